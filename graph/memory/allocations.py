"""One generation of one allocation, and how to learn cheaply that it is over."""

import bisect
import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import attrs

from identity.cuda.driver import api, call
from identity.errors import DriverError

_FEW_WORDS = 8  # NumPy takes longer to start than these take to read one by one


@attrs.frozen(eq=False)
class Allocation:
    """Shared by every graph that uses it. It never keeps the memory alive."""

    start: int
    size: int
    kind: str  # for people: "PyTorch storage"
    # Words in host memory that hold `start` and `size` for just as long as this generation lives.
    start_word: int | None = None
    size_word: int | None = None
    anchor: Any = None  # keeps those words readable
    # The driver's number for the allocation beneath. It gives no number out twice.
    buffer: int | None = None
    pooled: bool = False  # part of a graph's private pool, so alive for as long as that pool
    ownerless: bool = False  # no Python object holds it, so not every free can be seen
    vacant: bool = False  # it had been freed by the time the capture ended

    def __contains__(self, address: int) -> bool:
        return self.start <= address < self.start + self.size

    def fate(self) -> str | None:
        """What happened to it; None if it is still there."""
        if self.vacant:
            return "was freed before the capture ended"
        if self.start_word and (start := peek(self.start_word)) != self.start:
            return "was moved by a resize" if start else "was freed"
        if self.size_word and peek(self.size_word) != self.size:
            return "was resized"
        if self.buffer is not None and (buffer := buffer_at(self.start)) != self.buffer:
            return "was released" + ", and its address handed out again" * (buffer is not None)
        return None


# Memory that the graph being recorded owns, and which therefore cannot go stale.
OWN = Allocation(0, 0, "the graph's own memory", pooled=True)


@attrs.define
class Binding:
    """An allocation that a graph uses."""

    allocation: Allocation
    name: str | None
    # Certain: its address stands where a pointer is known to. Else only possible: the address is
    # a word in an opaque argument, which could be padding.
    certain: bool = False
    users: dict[int, str] = attrs.Factory(dict)  # the name of each node, by its place
    addresses: set[int] = attrs.Factory(set)


def peek(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def flagged(start: int, size: int, kind: str, **more: Any) -> Allocation:
    """An allocation whose end somebody will report, by calling `end`."""
    word = ctypes.c_uint64(start)
    return Allocation(start, size, kind, ctypes.addressof(word), anchor=word, **more)


def end(allocation: Allocation) -> None:
    allocation.anchor.value = 0


def readers(allocations: Iterable[Allocation]) -> list[Callable[[], object]]:
    """Functions whose results stay the same for as long as no allocation's fate changes."""
    words: set[int] = set()
    buffers: dict[int | None, int] = {}
    for allocation in allocations:
        words.update((allocation.start_word or 0, allocation.size_word or 0))
        buffers[allocation.buffer] = allocation.start
    words.discard(0)
    buffers.pop(None, None)
    found = [gather(sorted(words))] if words else []
    for start in buffers.values():
        # Not through `call`, which would add two thirds to the cost of each.
        found.append(partial(api().cuPointerGetAttribute, _buffer_id(), api().CUdeviceptr(start)))
    return found


def gather(addresses: Sequence[int]) -> Callable[[], object]:
    """Reads scattered words at 2 ns each, as indices into an array that spans them all."""
    import numpy  # not before: install() may be called before a program sets NumPy's variables

    lowest = min(addresses)
    indices = (numpy.array(addresses) - lowest) // 8
    span: Any = (ctypes.c_uint64 * (int(indices.max()) + 1)).from_address(lowest)
    # Most of the span is not mapped, so what is kept is nothing that would ever print it.
    array = numpy.frombuffer(span, numpy.uint64)
    if len(addresses) <= _FEW_WORDS:
        return partial(itemgetter(*indices.tolist()), array.data)
    pick = array.__getitem__
    return lambda: pick(indices).tobytes()


class Index:
    """The live allocations of one allocator, by address."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._known: dict[int, Allocation] = {}
        self._sweep_at = 1024

    def find(self, address: int) -> Allocation | None:
        while at := bisect.bisect(self._starts, address):
            allocation = self._known[self._starts[at - 1]]
            if not allocation.fate():
                return allocation if address in allocation else None
            del self._known[self._starts.pop(at - 1)]
        return None

    def add(self, allocation: Allocation) -> Allocation:
        if len(self._starts) >= self._sweep_at:
            self._known = {start: a for start, a in self._known.items() if not a.fate()}
            self._starts = sorted(self._known)
            self._sweep_at = max(1024, 2 * len(self._starts))
        if allocation.start not in self._known:
            bisect.insort(self._starts, allocation.start)
        self._known[allocation.start] = allocation
        return allocation

    def __iter__(self) -> Iterator[Allocation]:
        return iter(list(self._known.values()))


def _buffer_id() -> Any:
    return api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID


def buffer_at(address: int) -> int | None:
    try:
        return int(call("cuPointerGetAttribute", _buffer_id(), address))
    except DriverError:
        return None


class Region(NamedTuple):
    """An allocation as the driver sees it. A caching allocator cuts one into many."""

    start: int
    size: int
    buffer: int
    host: bool


@cache
def _region_attributes() -> list[Any]:
    names = ("RANGE_START_ADDR", "RANGE_SIZE", "BUFFER_ID", "MEMORY_TYPE")
    return [getattr(api().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]


def region_at(address: int) -> Region | None:
    start, size, buffer, memory = call("cuPointerGetAttributes", 4, _region_attributes(), address)
    if not buffer:
        return None
    host = memory == api().CUmemorytype.CU_MEMORYTYPE_HOST
    if not host:
        # In reserved address space, the range above is the reservation and this is the mapping.
        with contextlib.suppress(DriverError):  # as on a thread that has no context
            start, size = call("cuMemGetAddressRange", address)
    return Region(int(start), size, buffer, host)
