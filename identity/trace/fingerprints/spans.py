"""Where a tensor's bytes are, in as few dimensions as give them in the same order."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple


class Layout(NamedTuple):
    """Runs of adjacent bytes. A contiguous tensor is one run, and has no dimensions."""

    run: int
    sizes: tuple[int, ...]  # outermost first
    strides: tuple[int, ...]  # in bytes
    size: int  # of all the runs together
    extent: int  # from the first byte to after the last


Span = tuple[int, Layout, int]  # the address, the layout, and the seed of the fingerprint


@lru_cache(maxsize=4096)
def layout_of(
    itemsize: int, shape: Sequence[int], strides: Sequence[int], in_memory_order: bool = False
) -> Layout:
    """In memory order, every permutation of a tensor's dimensions has one layout."""
    if 0 in shape:
        return Layout(0, (), (), 0, 0)
    dimensions = [(step * itemsize, n) for n, step in zip(shape, strides, strict=True) if n > 1]
    if in_memory_order:
        dimensions = sorted((pair for pair in dimensions if pair[0]), reverse=True)
    merged = [(1, itemsize)]
    for stride, size in reversed(dimensions):
        inner_stride, inner_size = merged[-1]
        if stride == inner_stride * inner_size:
            merged[-1] = inner_stride, inner_size * size
        else:
            merged.append((stride, size))
    run, outer = merged[0][1], merged[:0:-1]
    sizes = tuple(size for _, size in outer)
    extent = run + sum(stride * (size - 1) for stride, size in outer)
    return Layout(run, sizes, tuple(stride for stride, _ in outer), run * prod(sizes), extent)
