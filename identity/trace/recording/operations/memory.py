"""Operands: which memory each tensor is, and its value, which is kept until that is written.

This runs for every operand of every operation, so it asks a tensor as little as it can.
"""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from identity.torch_internals import reading
from identity.trace.fingerprints import tensors as fingerprints
from identity.trace.fingerprints.spans import Layout, Span, layout_of
from identity.trace.fingerprints.tensors import HOST
from identity.trace.fingerprints.values import Value, form_and_seed
from identity.trace.model import Role

_READ, _REPEATED = Role.READ, Role.REPEATED
_Values = dict[tuple[int, int], Value]  # by where each begins, and its layout
_numbers = itertools.count(1)


class _Storage:
    __slots__ = ("epoch", "is_graphs", "names", "number", "reference", "values")

    def __init__(self, number: int, storage: Any) -> None:
        self.number, self.reference = number, weakref.ref(storage)
        self.is_graphs = False  # A graph uses this address, whichever tensor now stands for it.
        self.names: dict[int, str] | None = None
        self.values: _Values = {}
        self.epoch = -1


class _Shape(NamedTuple):
    itemsize: int
    form: str
    layout: Layout
    number: int  # stands for the layout, which is slow to hash
    size: int
    extent: int
    is_readable: bool  # by the kernel, at any alignment


class Operands:
    """One operation's operands. A row is an Operand without its value, which may be pending."""

    __slots__ = ("rows", "spans", "values", "waiting")

    def __init__(self) -> None:
        self.rows: list[tuple[Any, ...]] = []
        self.values: list[Value] = []
        # For each value that is yet to be taken: what to read, and where to put it and keep it.
        self.spans: list[tuple[int, Span]] = []
        self.waiting: list[tuple[int, _Values, tuple[int, int]]] = []


class Memory:
    def __init__(self) -> None:
        self._storages: dict[tuple[int, int], _Storage] = {}
        self._address = reading.address()
        self._epoch = 0
        self._is_captured = False
        self.sees_all_writes = False  # on the GPU; the CPU's memory is always read again

    def forget_values(self) -> None:
        self._epoch += 1

    def set_captured(self, is_captured: bool) -> None:
        """A value that a graph takes is of no use outside it, nor one from outside within."""
        if is_captured != self._is_captured:
            self._is_captured = is_captured
            self.forget_values()

    def clear(self) -> None:
        self.forget_values()
        known = self._storages.items()
        self._storages = {k: s for k, s in known if s.is_graphs or s.reference() is not None}

    def name(self, tensor: Any, name: str) -> None:
        for part in plain_parts(tensor):
            if found := fingerprints.span_of(part):
                start = part.storage_offset() * part.itemsize
                key = found[0], found[1][0] - start
                storage = self._storage(key, part.untyped_storage(), False)
                storage.names = {**(storage.names or {}), start: name}

    def _storage(self, key: tuple[int, int], held: Any, is_new: bool) -> _Storage:
        """Several storages may stand for one block, as those of two views of a NumPy array do."""
        if known := self._storages.get(key):
            first = known.reference()
            if first is held or known.is_graphs or (first is not None and not is_new):
                return known
        known = self._storages[key] = _Storage(next(_numbers), held)
        return known

    def add(
        self,
        operands: Operands,
        tensors: Iterable[Any],
        role: Role,
        *,
        is_readable: bool = True,
        are_new: bool = False,
    ) -> None:
        rows, values, is_read, epoch = operands.rows, operands.values, role is _READ, self._epoch
        code = int(role)
        is_kept = self.sees_all_writes and role is not _REPEATED
        for tensor in tensors:
            try:
                strides, ordinal = tensor.stride(), tensor.get_device()
                address, held = self._address(tensor), tensor.untyped_storage()
                shape = _shape(ordinal, tensor.dtype, tensor.shape, strides, is_read)
            except RuntimeError:  # It is sparse, nested or the like.
                rows.append((code, 0, 0, 0, False, fingerprints.form_of(tensor), (), ""))
                values.append(fingerprints.take([tensor])[0] if is_readable else None)
                continue
            itemsize, form, layout, number, size, extent, can_read = shape
            start = tensor.storage_offset() * itemsize
            if not size or address == start:  # It has no elements, or no memory.
                continue
            storage = self._storages.get(key := (ordinal, address - start))
            if not storage or storage.reference() is not held:
                storage = self._storage(key, held, are_new)
            if self._is_captured:
                storage.is_graphs = ordinal != HOST
                # A replay reads the host's memory later, when we are not there to see it.
                can_read = can_read and (ordinal != HOST or not strides)
            if storage.epoch != epoch or not is_read:
                storage.values, storage.epoch = {}, epoch
            name = storage.names.get(start, "") if storage.names else ""
            rows.append(
                (code, storage.number, start, start + extent, size == extent, form, strides, name)
            )
            value = storage.values.get((start, number)) if is_readable else None
            if value is None and is_readable and can_read:
                kept = storage.values if is_kept and ordinal != HOST else {}
                operands.spans.append((ordinal, (address, layout, 0)))
                operands.waiting.append((len(values), kept, (start, number)))
            values.append(value)

    def take(self, operands: Operands) -> None:
        """Start on the values that are not known, all in one launch."""
        if operands.spans:
            taken = fingerprints.take_spans(operands.spans, self._is_captured)
            for (at, kept, key), value in zip(operands.waiting, taken, strict=True):
                operands.values[at] = kept[key] = value
            operands.spans.clear()
            operands.waiting.clear()


@lru_cache(maxsize=4096)
def _shape(ordinal: int, dtype: Any, sizes: Any, strides: Any, is_read: bool) -> _Shape:
    layout = layout_of(dtype.itemsize, sizes, strides, is_read)
    can_read = fingerprints.can_read(ordinal, layout, dtype.itemsize % 16)
    form = form_and_seed(dtype, sizes)[0]
    return _Shape(
        dtype.itemsize, form, layout, _number(layout), layout.size, layout.extent, can_read
    )


@lru_cache(maxsize=4096)
def _number(layout: Layout) -> int:
    return next(_numbers)


def plain_parts(tensor: Any) -> Iterator[Any]:
    if (inner := reading.inner(tensor)) is None:
        yield tensor
    for part in inner or ():
        yield from plain_parts(part)
