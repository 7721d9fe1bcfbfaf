"""Where the pointers are in the large structs that PyTorch's own kernels take.

These are tables that are mostly left uninitialised, and so the source of nearly all stray words.
A layout is only a guess from a type's name and size. The builder uses it if every pointer that it
yields leads to an allocation, and otherwise searches the whole struct.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from identity.cuda.nodes import Dim3

_TENSOR_LIST = re.compile(
    r"(?P<fused>FusedOptimizer)?TensorList(?:ScalarList)?Metadata"
    r"<(?:(?P<scalar>float|double), )?(?P<rows>\d)>$"
)
_SCALAR_SIZES = {None: 0, "float": 4, "double": 8}


class Layout(NamedTuple):
    pointers: list[int]
    rest: bytes = b""  # what may hold more


def words(data: bytes) -> list[int]:
    return memoryview(data)[: len(data) // 8 * 8].cast("Q").tolist()


def layout(spelling: str, data: bytes, grid: Dim3) -> Layout | None:
    """For an argument whose type is spelt so in C++; None if nothing is known about it."""
    match _family(spelling):
        case None:
            return None
        case "OffsetCalculator":
            return Layout([])
        case "TensorInfo":  # a pointer, then sizes and strides
            return Layout(words(data[:8]))
        case "TensorListAddresses":
            return Layout(words(data)[: grid[0]])
        case "CatArrInputTensorMetadata":
            return Layout([word for word in words(data)[: grid[1]] if word])
        case "ReduceOp":  # two offset calculators, then source, target and buffers
            return Layout(words(data[-64:-48]), data[-48:])
        case "gpu_kernel_impl" | "gpu_kernel_impl_nocast" if len(data) >= 416:
            # An offset calculator for n operands, then their pointers, then the functor.
            operands = (len(data) - 304) // 108
            start = -(-(304 + 100 * operands) // 8) * 8
            end = start + 8 * operands
            return Layout(words(data[start:end]), data[end:]) if end <= len(data) else None
        case name if name.endswith("Metadata") and (table := _TENSOR_LIST.search(spelling)):
            return _tensor_list(table, data, grid[0])
    return None


@lru_cache(maxsize=4096)
def _family(spelling: str) -> str | None:
    """The bare name of one of PyTorch's types."""
    ours = spelling.startswith(("at::", "OffsetCalculator<"))
    return spelling.partition("<")[0].rpartition("::")[2] if ours else None


def _tensor_list(match: re.Match[str], data: bytes, blocks: int) -> Layout | None:
    """Rows of addresses and one of sizes, then each block's tensor and each block's chunk."""
    rows, fused, scalar = int(match["rows"]), bool(match["fused"]), match["scalar"]
    # Releases that pass more than 4 KiB of arguments have longer tables, with wider indices.
    most_blocks, index_size = (320, 1) if len(data) <= 4096 else (2240, 2)
    indices = len(data) - most_blocks * (index_size + 4) - (0 if scalar else 8)
    columns, odd = divmod(indices, 8 * (rows + 2 if fused else rows + 1) + _SCALAR_SIZES[scalar])
    last = indices + (blocks - 1) * index_size
    tensors = int.from_bytes(data[last : last + index_size], "little") + 1
    if odd or blocks > most_blocks or tensors > columns:
        return None
    table = words(data[:indices])
    starts = [row * columns for row in range(rows)]
    if fused:  # A fused optimizer has the addresses of its step counts after the row of sizes.
        starts.append((rows + 1) * columns)
    return Layout([word for start in starts for word in table[start : start + tensors]])
