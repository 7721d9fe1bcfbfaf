"""Device memory, straight from the driver. Every copy has finished when its function returns."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from identity.cuda.contexts import wait
from identity.cuda.driver import api, call, release_with
from identity.errors import DriverError


class DeviceArray:
    """An allocation that our kernels, and whatever reads `__cuda_array_interface__`, accept."""

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.nbytes: int = math.prod(shape) * dtype.itemsize
        self.address = int(call("cuMemAlloc", max(self.nbytes, 1)))
        release_with(self, "cuMemFree", self.address)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self.address, False
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}


def is_pointer(value: object) -> bool:
    return isinstance(value, api().CUdeviceptr)


def upload(address: int, array: Any) -> None:
    if array.size:
        call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)
        wait()  # A copy from pageable memory returns as soon as the bytes are staged.


def download(address: int, into: Any) -> None:
    if into.size:
        call("cuMemcpyDtoH", into.ctypes.data, address, into.nbytes)


def fill(address: int, byte: int, size: int) -> None:
    if size:
        call("cuMemsetD8", address, byte, size)
        wait()


def write(address: int, data: bytes, stream: int) -> None:
    """Copy to the device, in order with the work on `stream`."""
    # Under capture this first call fails, whereas the copy would bake in a dead host address.
    call("cuStreamSynchronize", stream)
    call("cuMemcpyHtoDAsync", address, data, len(data), stream)
    call("cuStreamSynchronize", stream)


def read(address: int, size: int, stream: int) -> bytes:
    """Copy from the device, after the work on `stream`."""
    data = bytearray(size)
    call("cuStreamSynchronize", stream)
    call("cuMemcpyDtoH", data, address, size)
    return bytes(data)


def _buffer_id() -> Any:
    return api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID


def buffer_at(address: int) -> int | None:
    """The driver's number for the allocation at an address. It gives no number out twice."""
    try:
        return int(call("cuPointerGetAttribute", _buffer_id(), address))
    except DriverError:
        return None


def buffer_reader(address: int) -> Callable[[], object]:
    """Reads what `buffer_at` does. It bypasses `call`, which would add two thirds to its cost."""
    return partial(api().cuPointerGetAttribute, _buffer_id(), api().CUdeviceptr(address))


class Region(NamedTuple):
    """An allocation as the driver sees it. A caching allocator cuts one into many."""

    start: int
    size: int
    buffer: int
    host: bool


@cache
def _region_attributes() -> list[Any]:
    names = ("RANGE_START_ADDR", "RANGE_SIZE", "BUFFER_ID", "MEMORY_TYPE")
    return [getattr(api().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]


def region_at(address: int) -> Region | None:
    start, size, buffer, memory = call("cuPointerGetAttributes", 4, _region_attributes(), address)
    if not buffer:
        return None
    host = memory == api().CUmemorytype.CU_MEMORYTYPE_HOST
    if not host:
        # In reserved address space, the range above is the reservation and this is the mapping.
        with contextlib.suppress(DriverError):  # This fails on a thread that has no context.
            start, size = call("cuMemGetAddressRange", address)
    return Region(int(start), size, buffer, host)
