"""Memory that another framework lent, as through DLPack, from a pool that we cannot see into."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from identity.graph.guard.changes import Cause, Change, Monitor, to_memory
from identity.graph.memory import locator
from identity.graph.memory.allocations import Binding


class _Loan(NamedTuple):
    holders: list[Callable[[], object]]  # Each tells whether it has let go.
    change: Change


def monitor(bindings: Iterable[Binding], names: dict[int, str]) -> Monitor:
    """A loan ends with the last of its known holders. The lender may still have another."""
    unknown = [b for b in bindings if b.allocation.kind == locator.DRIVER_ALLOCATION]
    loans = list(_loans(unknown, names)) if unknown else []

    def changes() -> list[Change]:
        return [loan.change for loan in loans if all(has_ended() for has_ended in loan.holders)]

    return Monitor([changes] if loans else [], changes)


def _loans(bindings: list[Binding], names: dict[int, str]) -> Iterator[_Loan]:
    torch_memory, arrays = locator.adapters().get("torch"), list(_jax_arrays())
    for binding in bindings:
        region = binding.allocation
        for address in sorted(binding.addresses):
            holders: list[Callable[[], object]] = [end for span, end in arrays if address in span]
            if borrowed := torch_memory and torch_memory.borrowed.find(address):
                if (borrowed.start, borrowed.size) == (region.start, region.size):
                    continue  # The driver will tell of its end.
                holders.append(borrowed.fate)
            if holders:
                name = names.get(address) or (borrowed and names.get(borrowed.start))
                what = "went back to the framework that lent it"
                subject = name or f"lent memory at {address:#x}"
                yield _Loan(holders, to_memory(Cause.MEMORY, subject, what, binding))


def _jax_arrays() -> Iterator[tuple[range, Callable[[], bool]]]:
    # Asking for JAX's arrays would start its back end, which takes most of the GPU's memory.
    bridge = sys.modules.get("jax._src.xla_bridge")
    for array in sys.modules["jax"].live_arrays() if getattr(bridge, "_backends", None) else ():
        with suppress(Exception):  # It is sharded over several devices, or was deleted.
            start = array.unsafe_buffer_pointer()
            yield range(start, start + array.nbytes), partial(_has_ended, weakref.ref(array))


def _has_ended(reference: weakref.ref[Any]) -> bool:
    return (array := reference()) is None or bool(array.is_deleted())
