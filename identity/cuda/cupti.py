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

from identity.cuda import contexts
from identity.cuda.nodes import Dim3
from identity.errors import CaptureError
from identity.torch_internals import profiler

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
            f"recording kernels needs CUPTI; install nvidia-cuda-cupti ({error})"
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
    """A list that, after the block, has the symbol, grid and block of each kernel it launched.

    CUPTI gives its records to one user at a time, and PyTorch's profiler always has precedence.
    Raises CaptureError if one is in use as the block begins, or at its end if one began within it.
    """
    has_torch = "torch" in sys.modules
    if has_torch and profiler.is_in_use():
        raise CaptureError(
            "an eager run cannot be recorded inside a profiler, or during its warm-up; "
            "record it before the profiler starts or after it stops"
        )
    if not _in_use.acquire(blocking=False):
        raise CaptureError("an eager run cannot be recorded inside another")
    found: list[tuple[str, Dim3, Dim3]] = []
    recording = contextlib.ExitStack()
    has_given_way = False

    def give_way() -> None:
        # If we stopped only at the end of the block, that would turn the profiler's records off.
        nonlocal has_given_way
        has_given_way = True
        with contextlib.suppress(CaptureError):  # Our failure must not stop the profiler.
            recording.close()

    try:
        with contextlib.ExitStack() as undo, recording:
            if has_torch:
                profiler.hook_start(undo, give_way)
            call("cuptiActivityRegisterCallbacks", _lend, _collect)
            call("cuptiActivityEnable", _CONCURRENT_KERNEL)
            recording.callback(call, "cuptiActivityFlushAll", _FORCED)
            recording.callback(call, "cuptiActivityDisable", _CONCURRENT_KERNEL)
            yield found
            contexts.wait()  # A kernel has its record only when it has finished.
        if has_given_way:
            raise CaptureError(
                "a profiler began, or began its warm-up, during an eager run, so not every kernel "
                "was recorded; start and step the profiler outside the `with` block"
            )
        found += [record[1:] for record in sorted(_records)]
    finally:
        _records.clear()
        _in_use.release()
