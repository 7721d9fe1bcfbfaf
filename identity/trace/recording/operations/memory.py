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
_Values = dict[tuple[int, Layout], Value]  # by where each begins


class _Storage:
    __slots__ = ("epoch", "is_graphs", "names", "number", "reference", "values")

    def __init__(self, number: int, storage: Any) -> None:
        self.number, self.reference = number, weakref.ref(storage)
        self.is_graphs = False  # A graph uses this address, whichever tensor now stands for it.
        self.names: dict[int, str] = {}
        self.values: _Values = {}
        self.epoch = -1


class _Shape(NamedTuple):
    ordinal: int
    itemsize: int
    form: str
    layout: Layout
    is_dense: bool
    is_readable: bool  # by the kernel, at any alignment


class Operands:
    """Those of one operation. Each row is an Operand without its value, which may be pending."""

    __slots__ = ("rows", "spans", "values", "waiting")

    def __init__(self) -> None:
        self.rows: list[tuple[Any, ...]] = []
        self.values: list[Value] = []
        # For each value that is yet to be taken: what to read, and where to put it and keep it.
        self.spans: list[tuple[int, Span]] = []
        self.waiting: list[tuple[int, _Values, tuple[int, Layout]]] = []


class Memory:
    def __init__(self) -> None:
        self._storages: dict[tuple[int, int], _Storage] = {}
        self._numbers = itertools.count(1)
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
                self._storage(key, part.untyped_storage(), False).names[start] = name

    def _storage(self, key: tuple[int, int], held: Any, is_new: bool) -> _Storage:
        """Several storages may stand for one block, as those of two views of a NumPy array do."""
        if known := self._storages.get(key):
            first = known.reference()
            if first is held or known.is_graphs or (first is not None and not is_new):
                return known
        known = self._storages[key] = _Storage(next(self._numbers), held)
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
        code = int(role)  # The garbage collector ignores a tuple of plain values.
        for tensor in tensors:
            try:
                strides, address, held = (
                    tensor.stride(),
                    self._address(tensor),
                    tensor.untyped_storage(),
                )
                shape = _shape(tensor.device, tensor.dtype, tensor.shape, strides, is_read)
            except RuntimeError:  # It is sparse, nested or the like.
                shape = None
            if not shape:
                rows.append((code, 0, 0, 0, False, fingerprints.form_of(tensor), (), ""))
                values.append(fingerprints.take([tensor])[0] if is_readable else None)
                continue
            ordinal, itemsize, form, layout, is_dense, can_read = shape
            start = tensor.storage_offset() * itemsize
            if not layout.size or address == start:  # It has no elements, or no memory.
                continue
            storage = self._storage((ordinal, address - start), held, are_new)
            if self._is_captured and ordinal != HOST:
                storage.is_graphs = True
            if storage.epoch != epoch or not is_read:
                storage.values, storage.epoch = {}, epoch
            end, name = start + layout.extent, storage.names.get(start, "")
            rows.append((code, storage.number, start, end, is_dense, form, strides, name))
            values.append(value := storage.values.get((start, layout)) if is_readable else None)
            # A replay reads the host's memory later, when we are not there to see it.
            is_late = self._is_captured and ordinal == HOST and strides
            if value is None and is_readable and can_read and not is_late:
                is_kept = self.sees_all_writes and ordinal != HOST and role is not _REPEATED
                kept = storage.values if is_kept else {}
                operands.spans.append((ordinal, (address, layout, 0)))
                operands.waiting.append((len(values) - 1, kept, (start, layout)))

    def take(self, operands: Operands) -> None:
        """Start on the values that are not known, all in one launch."""
        if operands.spans:
            taken = fingerprints.take_spans(operands.spans, self._is_captured)
            for (at, kept, key), value in zip(operands.waiting, taken, strict=True):
                operands.values[at] = kept[key] = value
            operands.spans.clear()
            operands.waiting.clear()


@lru_cache(maxsize=4096)
def _shape(device: Any, dtype: Any, sizes: Any, strides: Any, is_read: bool) -> _Shape | None:
    if device.type not in ("cpu", "cuda"):
        return None
    layout = layout_of(dtype.itemsize, sizes, strides, is_read)
    ordinal = device.index if device.type == "cuda" else HOST
    can_read = fingerprints.can_read(ordinal, layout, dtype.itemsize % 16)
    form = form_and_seed(dtype, sizes)[0]
    return _Shape(ordinal, dtype.itemsize, form, layout, layout.size == layout.extent, can_read)


def plain_parts(tensor: Any) -> Iterator[Any]:
    if (inner := reading.inner(tensor)) is None:
        yield tensor
    for part in inner or ():
        yield from plain_parts(part)
