"""Fingerprints of a GPU's memory: many in one launch, and no wait."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import resources

from identity.cache import compile
from identity.cuda import background
from identity.cuda.device import describe
from identity.runtime.registry import FINGERPRINT_KERNEL, FINGERPRINT_SOURCE
from identity.trace.fingerprints.boards import CELL_SIZE, Board, Cell, Pool
from identity.trace.fingerprints.spans import Layout, Span
from identity.trace.fingerprints.values import Copies

# These are as in kernel.cu. The table is the kernel's argument, which has room for 4 KB.
_THREADS, _RANK, _ENTRIES = 256, 6, 46
_ENTRY = struct.Struct("<4QI52s")
_GEOMETRY = struct.Struct(f"<2H{2 * _RANK}I")
_BYTES_PER_BLOCK = 16 << 10
_BLOCKS_PER_MULTIPROCESSOR = 8


class Device:
    def __init__(self, ordinal: int) -> None:
        self.ordinal, found = ordinal, describe(ordinal)
        self._context = background.Context(ordinal)
        self._most_blocks = found.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        self._live, self._captured = Pool(self._context, False), Pool(self._context, True)
        self._table = ctypes.create_string_buffer(_ENTRY.size * _ENTRIES)
        self._launch = self._context.kernel(
            cubin(found.arch), FINGERPRINT_KERNEL, _THREADS, self._table
        )
        self._lock = threading.RLock()

    def take(
        self, spans: Sequence[Span], stream: int, boards: dict[Board, "Device"] | None = None
    ) -> list[Cell]:
        """If the stream is being captured, `boards` gains those that the graph will write."""
        cells: list[Cell] = []
        with self._lock:
            if boards is not None and self._captured.board not in boards:
                self._captured.board = None  # Each graph has boards of its own.
            for start in range(0, len(spans), _ENTRIES):
                some = spans[start : start + _ENTRIES]
                board, first = (self._live if boards is None else self._captured).reserve(len(some))
                scratch, results, blocks = board.memory.scratch, board.memory.results, 0
                for row, (address, layout, seed) in enumerate(some):
                    size, cell = layout.size, (first + row) * CELL_SIZE
                    blocks += min(size // _BYTES_PER_BLOCK + 1, self._most_blocks)
                    entry = address, size, scratch + cell, results + cell, blocks
                    _ENTRY.pack_into(
                        self._table, row * _ENTRY.size, *entry, geometry(layout, address % 16)
                    )
                    cells.append(Cell(board, first + row, seed))
                self._launch(blocks, stream)
                if boards is not None:
                    boards[board] = self
                    background.hide_last_launch(stream)
        return cells

    def fetch(self, captured: Board, stream: int) -> Copies:
        """Copy what a replay on this stream has written, before the next one overwrites it."""
        with self._lock:
            board, first = self._live.reserve(captured.memory.used)
            target, size = (
                board.memory.results + first * CELL_SIZE,
                captured.memory.used * CELL_SIZE,
            )
            self._context.copy_to_host(target, captured.memory.results, size, stream)
        return {captured: (board, first)}


at = cache(Device)


def cubin(arch: str) -> bytes:
    source = resources.files(__package__).joinpath("kernel.cu").read_text()
    # A strict run is traced even if the NVRTC here is one whose output cannot be cached.
    return compile(source, FINGERPRINT_SOURCE, arch, options=["-std=c++17"], strict=False).data


@lru_cache(maxsize=4096)
def geometry(layout: Layout, misalignment: int) -> bytes | None:
    """The end of a table's entry. None if the kernel cannot follow these strides."""
    bits = 16 | misalignment | (layout.run if layout.sizes else 0)
    for stride in layout.strides:
        bits |= stride
    if misalignment:  # Only a whole pair may be followed by a part of one.
        bits |= layout.run
    unit = bits & -bits
    sizes, strides = list(layout.sizes[::-1]), [stride // unit for stride in layout.strides[::-1]]
    if sizes and layout.run > unit:
        sizes, strides = [layout.run // unit, *sizes], [1, *strides]
    if sizes and (len(sizes) > _RANK or max(layout.size // unit, *strides) >> 32):
        return None
    unused = [0] * (_RANK - len(sizes))
    return _GEOMETRY.pack(unit, len(sizes), *sizes, *unused, *strides, *unused)
