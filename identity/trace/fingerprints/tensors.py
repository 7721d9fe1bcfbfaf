"""Fingerprints of PyTorch's tensors, of whatever kind."""

import time
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from identity import torch_internals
from identity.errors import InputError
from identity.torch_internals import reading
from identity.trace.fingerprints import host
from identity.trace.fingerprints.spans import Layout, Span, layout_of
from identity.trace.fingerprints.values import Combined, Value, form_and_seed

if TYPE_CHECKING:
    from identity.trace.fingerprints.boards import Board
    from identity.trace.fingerprints.device import Device

HOST = -1
# While a graph is captured under a trace, these are the boards that its replays will write.
capturing: "dict[Board, Device] | None" = None


def of_all(tensors: Sequence[Any]) -> list[int]:
    """Raises InputError for what has no fingerprint. There is one wait for them all."""
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"a fingerprint is of a torch.Tensor, not a {type(tensor).__name__}")
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise InputError("a fingerprint cannot be read while a graph is being captured")
    with reading.unobserved()():
        values = take(tensors)
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return list(map(_arrived, values, tensors))


def _arrived(value: Value, tensor: Any) -> int:
    if value is None:
        raise InputError(
            f"a {type(tensor).__name__} of {form_of(tensor)} on {tensor.device} has no "
            "fingerprint: its elements are not in the memory of the CPU or a GPU"
        )
    # A subclass may keep its parts on another device than its own.
    while (found := value if isinstance(value, int) else value.poll()) is None:
        time.sleep(0.001)
    return found


def form_of(tensor: Any) -> str:
    return form_and_seed(tensor.dtype, () if tensor.is_nested else tensor.shape)[0]


def take(tensors: Sequence[Any]) -> list[Value]:
    """Start their fingerprints in the current streams. No mode of PyTorch's may be watching."""
    found = list(map(span_of, tensors))
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    values = iter(take_spans(list(filter(None, found)), is_captured))
    return [next(values) if span else _of_parts(t) for t, span in zip(tensors, found, strict=True)]


def span_of(tensor: Any) -> tuple[int, Span] | None:
    """The device and the bytes of a tensor. None unless its elements are just those bytes."""
    if not (tensor.is_cuda or tensor.is_cpu) or not reading.is_plain()(tensor):
        return None
    shape, itemsize = tensor.shape, tensor.itemsize
    layout = layout_of(itemsize, shape, tensor.stride())
    # FSDP frees a storage under its tensors.
    end = tensor.storage_offset() * itemsize + layout.extent
    if layout.size and end > tensor.untyped_storage().nbytes():
        return None
    ordinal, address = tensor.get_device() if layout.size else HOST, reading.address()(tensor)
    if not can_read(ordinal, layout, address % 16):
        return None
    return ordinal, (address, layout, form_and_seed(tensor.dtype, shape)[1])


def can_read(ordinal: int, layout: Layout, misalignment: int) -> bool:
    return ordinal == HOST or not layout.sizes or bool(_gpu().geometry(layout, misalignment))


def take_spans(spans: Sequence[tuple[int, Span]], is_captured: bool) -> Sequence[Value]:
    by_device: dict[int, list[Span]] = {}
    for ordinal, span in spans:
        by_device.setdefault(ordinal, []).append(span)
    if len(by_device) == 1:
        return _take_on(*by_device.popitem(), is_captured)
    taken = {at: iter(_take_on(at, some, is_captured)) for at, some in by_device.items()}
    return [next(taken[ordinal]) for ordinal, _ in spans]


def _take_on(ordinal: int, spans: list[Span], is_captured: bool) -> Sequence[Value]:
    if ordinal == HOST:
        return list(map(host.fingerprint, spans))
    if is_captured and capturing is None:  # We would not hear of this graph's replays.
        return [None] * len(spans)
    stream, boards = torch_internals.raw_stream()(ordinal), capturing if is_captured else None
    cells: Sequence[Value] = _gpu().at(ordinal).take(spans, stream, boards)
    return cells


@cache
def _gpu() -> Any:
    """A program without a GPU needs no driver and no compiler."""
    return import_module("identity.trace.fingerprints.device")


def _of_parts(tensor: Any) -> Value:
    parts = take(list(_parts(tensor)))
    known = [part for part in parts if part is not None]
    if not parts or len(known) < len(parts):
        return None
    # A tensor that only stands for another, as a lazy conjugate does, has that one's fingerprint.
    if len(known) == 1 and not tensor.is_nested:
        return known[0]
    return Combined(f"{tensor.layout} {form_of(tensor)}", known)


def _parts(tensor: Any) -> Iterator[Any]:
    """The tensors that hold the elements of one that has no span."""
    if (inner := reading.inner(tensor)) is not None:
        yield from inner
    elif not (tensor.is_cuda or tensor.is_cpu):
        return
    elif tensor.is_nested:
        yield from tensor.detach().unbind()
    elif tensor.is_mkldnn:
        yield tensor.detach().to_dense()
    elif tensor.is_quantized:
        yield from (tensor.int_repr(), tensor.dequantize())
    elif tensor.layout != torch.strided:
        yield from reading.sparse_parts(tensor)
    elif tensor.is_conj() or tensor.is_neg():
        yield tensor.detach().resolve_conj().resolve_neg()
    elif (
        reading.is_plain()(tensor)
        and tensor.untyped_storage().nbytes()
        and not tensor.is_contiguous()
    ):
        yield tensor.detach().contiguous()  # The kernel cannot follow so many strides.
