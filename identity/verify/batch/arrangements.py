"""The batches in which a row must keep its bits. No I/O."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from identity.verify.batch.layout import Rows

# One row has few values to differ in, so this many are each run alone.
_ALONE = 16
# Every size up to this one is tried, since libraries have special kernels for the smallest.
_SMALL = 8


class Varied(enum.StrEnum):
    SIZE = "the batch's size"
    NEIGHBOURS = "the other rows"
    POSITION = "its position"
    SIZE_AND_POSITION = "the batch's size or its position"


class Arrangement(NamedTuple):
    """A batch, as the row in each place. A number past the last row stands for a foreign row."""

    varied: Varied
    sources: Rows


def arrangements(rows: int, *, resizable: bool) -> Iterator[Arrangement]:
    """Those that vary one thing come first, so that the first difference names its cause."""
    every = np.arange(rows)
    smaller = sizes(rows) if resizable else []
    for size in smaller:
        yield Arrangement(Varied.SIZE, every[:size])
    for kept in (*halves(rows), every[:1], every[-1:]):
        yield Arrangement(Varied.NEIGHBOURS, among_foreign(rows, kept))
    for order in every[::-1], np.roll(every, 1), np.random.default_rng(0).permutation(rows):
        yield Arrangement(Varied.POSITION, order)
    for size in smaller:
        yield Arrangement(Varied.SIZE_AND_POSITION, every[-size:])
    if resizable:
        for row in np.unique(np.linspace(0, rows - 1, _ALONE, dtype=np.intp))[1:-1]:
            yield Arrangement(Varied.SIZE_AND_POSITION, every[row : row + 1])


def sizes(rows: int) -> list[int]:
    """The sizes below the whole. Tiles and dispatch rules change around powers of two."""
    edges = {(1 << power) + step for power in range(rows.bit_length()) for step in (-1, 0, 1)}
    chosen = edges | {*range(_SMALL + 1), rows // 2, rows - 1}
    return sorted(size for size in chosen if 0 < size < rows)


def halves(rows: int) -> tuple[Rows, Rows]:
    """The even rows and the odd ones. One half lacks the batch's largest value."""
    return np.arange(0, rows, 2), np.arange(1, rows, 2)


def among_foreign(rows: int, kept: Rows) -> Rows:
    sources = np.arange(rows, 2 * rows)
    sources[kept] = kept
    return sources
