"""Which kernels run, from CUPTI's activity records. These need no help from the code that runs."""

import contextlib
import ctypes
import struct
import sys
import threading
from collections.abc import Iterator
from ctypes import POINTER, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

from identity import torch_internals
from identity.cuda import contexts
from identity.cuda.nodes import Dim3
from identity.errors import CaptureError

_CONCURRENT_KERNEL, _FORCED = 10, 1
_BUFFER_SIZE = 1 << 20
# Kind, grid, block, correlation number and name, where every CUpti_ActivityKernel since 4 has them.
_KERNEL = struct.Struct("<I48x6i16xI8xQ")

_in_use = threading.Lock()
_buffers: dict[int, Any] = {}
_records: list[tuple[int, str, Dim3, Dim3]] = []


@cache
def library() -> Any:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cupti").abs_path)
    except (OSError, RuntimeError) as error:
        raise CaptureError(
            f"recording an eager run needs CUPTI; install nvidia-cuda-cupti ({error})"
        ) from error


@ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))  # type: ignore[untyped-decorator]
def _lend(address: Any, size: Any, most_records: Any) -> None:
    buffer = ctypes.create_string_buffer(_BUFFER_SIZE)
    _buffers[ctypes.addressof(buffer)] = buffer
    address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_SIZE, 0


@ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)  # type: ignore[untyped-decorator]
def _collect(_context: int, _stream: int, address: int, _size: int, filled: int) -> None:
    record, advance = c_void_p(), library().cuptiActivityGetNextRecord
    while not advance(c_void_p(address), c_size_t(filled), ctypes.byref(record)):
        if c_uint32.from_address(record.value or 0).value == _CONCURRENT_KERNEL:
            _, *shape, order, name = _KERNEL.unpack(ctypes.string_at(record, _KERNEL.size))
            _records.append((order, ctypes.string_at(name).decode(), (*shape[:3],), (*shape[3:],)))
    _buffers.pop(address, None)


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise CaptureError(f"{name} failed with CUPTI status {status}; is a profiler attached?")


@contextlib.contextmanager
def kernels() -> Iterator[list[tuple[str, Dim3, Dim3]]]:
    """A list that, after the block, has the symbol, grid and block of each kernel it launched."""
    profiling = "torch" in sys.modules and torch_internals.profiler_enabled()()
    if profiling or not _in_use.acquire(blocking=False):
        raise CaptureError("an eager run cannot be recorded inside another, or inside a profiler")
    found: list[tuple[str, Dim3, Dim3]] = []
    try:
        call("cuptiActivityRegisterCallbacks", _lend, _collect)
        call("cuptiActivityEnable", _CONCURRENT_KERNEL)
        try:
            yield found
            contexts.wait()  # A kernel has its record only when it has finished.
        finally:
            call("cuptiActivityDisable", _CONCURRENT_KERNEL)
            call("cuptiActivityFlushAll", _FORCED)
        found += [record[1:] for record in sorted(_records)]
    finally:
        _records.clear()
        _in_use.release()
