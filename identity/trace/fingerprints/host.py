"""Fingerprints of the host's memory."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from identity.trace.fingerprints.spans import Layout, Span
from identity.trace.fingerprints.values import GOLDEN, MASK

_WORDS = 1 << 15  # This many stay in the CPU's cache through every pass over them.
_OFFSETS = np.arange(1, _WORDS + 1, dtype=np.uint64) * np.uint64(GOLDEN)
_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)
_LAST_SHIFT = np.uint64(31)


def fingerprint(span: Span) -> int:
    address, layout, total = span
    done = 0
    for words in _words(address, layout):
        mixed = words + _OFFSETS[: len(words)]
        if done:
            mixed += np.uint64(done * GOLDEN & MASK)
        for shift, factor in _ROUNDS:
            mixed ^= mixed >> shift
            mixed *= factor
        mixed ^= mixed >> _LAST_SHIFT
        total += int(mixed.sum())
        done += len(words)
    return total & MASK


def _words(address: int, layout: Layout) -> Iterator[Any]:
    run, sizes, strides, size, extent = layout
    if not size:
        return
    # Tensor.numpy() would forbid the storage ever to be resized, so the address is read directly.
    interface = {"data": (address, True), "shape": (extent,), "typestr": "|u1", "version": 3}
    memory: Any = np.asarray(SimpleNamespace(__array_interface__=interface))
    if sizes:
        runs = np.ndarray(sizes, f"V{run}", memory, 0, strides)
        memory = np.ascontiguousarray(runs).reshape(-1).view(np.uint8)
    for start in range(0, size, _WORDS * 8):
        piece = memory[start : start + _WORDS * 8]
        if len(piece) % 8:
            piece = np.concatenate([piece, np.zeros(-len(piece) % 8, np.uint8)])
        yield piece.view("<u8")
