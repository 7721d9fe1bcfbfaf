"""Device memory and streams, straight from the driver. Every copy is over when it returns."""

import contextlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from identity.cuda.driver import api, call
from identity.errors import DriverError


class DeviceArray:
    """An allocation that our kernels, and whatever reads `__cuda_array_interface__`, accept."""

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.nbytes: int = math.prod(shape) * dtype.itemsize
        self.address = int(call("cuMemAlloc", max(self.nbytes, 1)))
        _release_with(self, "cuMemFree", self.address)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self.address, False
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}


class Stream:
    """A stream that can be captured."""

    def __init__(self) -> None:
        self.handle = int(call("cuStreamCreate", api().CUstream_flags.CU_STREAM_NON_BLOCKING))
        _release_with(self, "cuStreamDestroy", self.handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def upload(address: int, array: NDArray[Any]) -> None:
    if array.size:
        call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)
        wait()  # from pageable memory, the call returns once the bytes are staged


def download(address: int, into: NDArray[Any]) -> None:
    if into.size:
        call("cuMemcpyDtoH", into.ctypes.data, address, into.nbytes)


def fill(address: int, byte: int, size: int) -> None:
    if size:
        call("cuMemsetD8", address, byte, size)
        wait()


def wait() -> None:
    """Wait for every stream. Raises DriverError if a kernel has ever crashed in this context."""
    call("cuCtxSynchronize")


def _release_with(owner: object, function: str, handle: int) -> None:
    def release() -> None:
        with contextlib.suppress(DriverError):  # the context has crashed, or is gone
            call(function, handle)

    weakref.finalize(owner, release).atexit = False
