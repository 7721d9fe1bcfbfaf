"""Running an operation in a way that leaves no mark, so that it can be run again."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from identity.trace.fingerprints import tensors as fingerprints
from identity.trace.fingerprints.spans import layout_of
from identity.trace.model import Role, Source
from identity.trace.recording.operations.calls import Call


def can_repeat(call: Call, is_captured: bool) -> bool:
    """Other ranks would have to repeat a collective, and a capture cannot rewind a generator."""
    if call.is_late or call.role == Role.ALLOCATED or call.source == Source.COLLECTIVE:
        return False
    return not (is_captured and call.generator) and all(map(fingerprints.span_of, call.written))


@contextlib.contextmanager
def undone(written: Sequence[Any], generators: Sequence[Any]) -> Iterator[None]:
    """What the block writes to these tensors, and draws from these generators, is put back."""
    places = [_bytes_of(tensor) for tensor in written if tensor.numel()]
    saved = [place.clone() for place in places]
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for place, before in zip(places, saved, strict=True):
            place.copy_(before)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _bytes_of(tensor: Any) -> Any:
    """A tensor of its own, so that autograd counts no write, and strides do not matter."""
    extent = layout_of(tensor.itemsize, tensor.shape, tensor.stride()).extent
    start = tensor.storage_offset() * tensor.itemsize
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), start, (extent,))
