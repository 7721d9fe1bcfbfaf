"""The cells to which the kernel writes its sums, and from which the host reads them.

A cell holds a sum and its complement. It is zero until then, so the host can tell that a sum has
arrived with no event and no wait, and from any thread.
"""

import ctypes
import weakref
from collections import deque
from typing import NamedTuple

import numpy as np

from identity.cuda.background import Context
from identity.trace.fingerprints.values import MASK, Copies

CELLS, CELL_SIZE = 4096, 16


class Memory:
    """A graph writes the same cells at each replay, so its own are on the device."""

    def __init__(self, context: Context, for_graph: bool) -> None:
        self.scratch = context.zeros(CELLS * CELL_SIZE)
        self.results = (context.zeros if for_graph else context.host_zeros)(CELLS * CELL_SIZE)
        self.words = (ctypes.c_uint64 * (0 if for_graph else CELLS * 2)).from_address(self.results)
        self.used = 0

    def clear(self) -> bool:
        """Make it as new, unless a kernel has yet to write to it."""
        words = np.asarray(self.words)[: self.used * 2]
        if (words[::2] != ~words[1::2]).any():
            return False
        words[:] = self.used = 0
        return True


class Board:
    """Memory that is lent for as long as one of its cells is referred to."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory


class Cell(NamedTuple):
    board: Board
    number: int
    seed: int

    def poll(self) -> int | None:
        words = self.board.memory.words
        total: int = words[2 * self.number]
        return (total + self.seed) & MASK if total ^ words[2 * self.number + 1] == MASK else None

    def replayed(self, copies: Copies) -> "Cell":
        board, first = copies[self.board]
        return Cell(board, first + self.number, self.seed)


class Pool:
    def __init__(self, context: Context, for_graph: bool) -> None:
        self._context, self._for_graph = context, for_graph
        self._returned: deque[Memory] = deque()
        self.board: Board | None = None

    def reserve(self, cells: int) -> tuple[Board, int]:
        """A board with that many adjacent cells, and the number of the first."""
        if not self.board or self.board.memory.used + cells > CELLS:
            self.board = self._lend()
        self.board.memory.used += cells
        return self.board, self.board.memory.used - cells

    def _lend(self) -> Board:
        if self._returned and self._returned[0].clear():
            memory = self._returned.popleft()
        else:
            self._returned.rotate(-1)
            memory = Memory(self._context, self._for_graph)
        board = Board(memory)
        weakref.finalize(board, self._returned.append, memory).atexit = False
        return board
