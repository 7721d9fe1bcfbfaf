"""Operands: which memory each tensor is, and its value, which is kept until that is written."""

import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from identity.torch_internals import reading
from identity.trace.fingerprints import tensors as fingerprints
from identity.trace.fingerprints.spans import Layout, Span
from identity.trace.fingerprints.tensors import HOST
from identity.trace.fingerprints.values import Value
from identity.trace.model import Operand, Role

# A tensor, what it is to its operation, and whether its value can be read now.
Use = tuple[Any, Role, bool]


class Storage:
    __slots__ = ("epoch", "is_graphs", "key", "names", "number", "reference", "values")

    def __init__(self, number: int, key: tuple[int, int], storage: Any) -> None:
        self.number, self.key, self.reference = number, key, weakref.ref(storage)
        self.is_graphs = False  # A graph writes it, whichever tensor now stands for it.
        self.names: dict[int, str] = {}
        self.values: dict[tuple[int, Layout], Value] = {}
        self.epoch = -1


class Memory:
    def __init__(self) -> None:
        self._storages: dict[tuple[int, int], Storage] = {}
        self._numbers = itertools.count(1)
        self._epoch = 0
        self.sees_all_writes = False  # on the GPU; the CPU's memory is always read again

    def forget_values(self) -> None:
        self._epoch += 1

    def clear(self) -> None:
        self.forget_values()
        alive = (each for each in self._storages.values() if each.is_graphs or each.reference())
        self._storages = {each.key: each for each in alive}

    def replayed(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            storage.is_graphs, self._storages[storage.key] = True, storage

    def name(self, tensor: Any, name: str) -> None:
        for part in plain_parts(tensor):
            if found := fingerprints.span_of(part):
                storage, start = self._storage(part, found[0], found[1].address, False)
                storage.names[start] = name

    def _storage(
        self, tensor: Any, ordinal: int, address: int, is_new: bool
    ) -> tuple[Storage, int]:
        """Several storages may stand for one block, as Inductor's graphs have it."""
        start, held = tensor.storage_offset() * tensor.itemsize, tensor.untyped_storage()
        known = self._storages.get(key := (ordinal, address - start))
        if known:
            first = known.reference()
            if first is held or (not is_new and (first is not None or known.is_graphs)):
                return known, start
        known = self._storages[key] = Storage(next(self._numbers), key, held)
        return known, start

    def operands(
        self,
        uses: Sequence[Use],
        *,
        written: list[Storage] | None = None,
        are_new: bool = False,
        afresh: bool = False,
    ) -> list[Operand]:
        """The values may be pending. `written` gains their storages."""
        rows: list[list[Any]] = []
        wanted: list[tuple[int, Span]] = []
        waiting: list[tuple[list[Any], Storage | None, tuple[int, Layout]]] = []
        for tensor, role, is_readable in uses:
            is_read = role == Role.READ
            if not (found := fingerprints.span_of(tensor, in_memory_order=is_read)):
                value = fingerprints.take([tensor])[0] if is_readable else None
                rows.append([role, 0, 0, 0, False, fingerprints.form_of(tensor), (), "", value])
                continue
            ordinal, (address, layout, _) = found
            if not layout.size:
                continue
            storage, start = self._storage(tensor, ordinal, address, are_new)
            if storage.epoch != self._epoch or not is_read:
                storage.values, storage.epoch = {}, self._epoch
            if written is not None:
                written.append(storage)
            is_kept = self.sees_all_writes and ordinal != HOST and role != Role.REPEATED
            value = storage.values.get((start, layout)) if is_kept and not afresh else None
            row: list[Any] = [role, storage.number, start, start + layout.extent, _is_dense(layout)]
            row += (
                fingerprints.form_of(tensor),
                tensor.stride(),
                storage.names.get(start, ""),
                value,
            )
            rows.append(row)
            if value is None and is_readable:
                wanted.append((ordinal, Span(address, layout, 0)))
                waiting.append((row, storage if is_kept else None, (start, layout)))
        for (row, kept, key), value in zip(waiting, fingerprints.take_spans(wanted), strict=True):
            row[-1] = value
            if kept:
                kept.values[key] = value
        return [tuple.__new__(Operand, row) for row in rows]


def _is_dense(layout: Layout) -> bool:
    return layout.size == layout.extent


def plain_parts(tensor: Any) -> Iterator[Any]:
    if (inner := reading.inner(tensor)) is None:
        yield tensor
    for part in inner or ():
        yield from plain_parts(part)
