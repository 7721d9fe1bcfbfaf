"""Fingerprints of PyTorch's tensors, of whatever kind."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from identity import torch_internals
from identity.errors import InputError
from identity.torch_internals import reading
from identity.trace.fingerprints import host
from identity.trace.fingerprints.spans import Span, layout_of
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


def take(tensors: Iterable[Any]) -> list[Value]:
    """Start on them in the current streams. No mode of PyTorch's may be watching."""
    values: list[Value] = []
    plain, held = [], []
    for tensor in tensors:
        if found := span_of(tensor):
            plain.append((len(values), *found))
            held.append(tensor)
        values.append(None if found else _of_parts(tensor))
    for (at, _, _), value in zip(plain, take_spans([row[1:] for row in plain]), strict=True):
        values[at] = value
    return values


def span_of(tensor: Any, *, in_memory_order: bool = False) -> tuple[int, Span] | None:
    """The device and the bytes of a tensor. None unless its elements are just those bytes."""
    if not (tensor.is_cuda or tensor.is_cpu) or not reading.is_plain()(tensor):
        return None
    shape, itemsize = tensor.shape, tensor.itemsize
    layout = layout_of(itemsize, shape, tensor.stride(), in_memory_order)
    # FSDP frees a storage under its tensors.
    end = tensor.storage_offset() * itemsize + layout.extent
    if layout.size and end > tensor.untyped_storage().nbytes():
        return None
    span = Span(reading.address()(tensor), layout, form_and_seed(tensor.dtype, shape)[1])
    if tensor.is_cuda and layout.sizes:
        from identity.trace.fingerprints.device import geometry

        if not geometry(layout, span.address % 16):
            return None
    return tensor.get_device(), span


def take_spans(spans: Sequence[tuple[int, Span]]) -> list[Value]:
    values: list[Value] = [None] * len(spans)
    on_devices = defaultdict[int, list[int]](list)
    for at, (ordinal, span) in enumerate(spans):
        if ordinal == HOST or not span.layout.size:
            values[at] = host.fingerprint(span)
        else:
            on_devices[ordinal].append(at)
    if not on_devices:
        return values
    from identity.trace.fingerprints import device  # A program without a GPU needs no driver.

    is_captured = torch.cuda.is_current_stream_capturing()
    if is_captured and capturing is None:  # We would not hear of this graph's replays.
        return values
    for ordinal, places in on_devices.items():
        stream, boards = torch_internals.raw_stream()(ordinal), capturing if is_captured else None
        cells = device.at(ordinal).take([spans[at][1] for at in places], stream, boards)
        for at, cell in zip(places, cells, strict=True):
            values[at] = cell
    return values


def _of_parts(tensor: Any) -> Value:
    parts = take(_parts(tensor))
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
