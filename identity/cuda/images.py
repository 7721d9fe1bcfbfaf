"""A cubin, PTX or fatbin that the driver has loaded, and the launching of its kernels."""

import contextlib
import ctypes
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from identity.cuda import device
from identity.cuda.driver import api, call
from identity.errors import DriverError

Dim = int | Sequence[int]

_INVALID_VALUE, _NOT_FOUND = 1, 500
_DEFAULT_SHARED_LIMIT = 48 * 1024


class Shape(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_memory: int = 0


class Image:
    """Raises DriverError if the driver rejects the data."""

    def __init__(self, data: bytes) -> None:
        self._library = call("cuLibraryLoadData", data, [], [], 0, [], [], 0)
        try:
            # Loading is lazy, so the driver first looks at the data in this call.
            self.handle = int(call("cuLibraryGetModule", self._library))
            count = call("cuLibraryGetKernelCount", self._library)
            handles = call("cuLibraryEnumerateKernels", count, self._library) if count else ()
            self.entry_points = [EntryPoint(self.handle, handle) for handle in handles]
        except DriverError:
            self.unload()
            raise

    def variable(self, symbol: str) -> tuple[int, int] | None:
        """The address and size of a global; None if there is no such global."""
        try:
            address, size = call("cuLibraryGetGlobal", self._library, symbol.encode())
        except DriverError as error:
            if error.code != _NOT_FOUND:
                raise
            return None
        return int(address), size

    def unload(self) -> None:
        call("cuLibraryUnload", self._library)


class EntryPoint:
    """The driver's side of one kernel."""

    def __init__(self, module: int, handle: Any) -> None:
        self.symbol: str = call("cuKernelGetName", handle).decode()
        self._module, self._handle = module, handle

    @cached_property
    def core(self) -> Any:
        from cuda import core

        return core.Kernel.from_handle(int(self._handle))

    def parameter_sizes(self) -> list[int]:
        return [size for _, size in parameters("cuKernelGetParamInfo", self._handle)]

    def allow_shared_memory(self, size: int) -> None:
        if size + self.core.attributes.shared_size_bytes > _DEFAULT_SHARED_LIMIT:
            limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            here = call("cuDeviceGet", device.current_ordinal())
            call("cuKernelSetAttribute", limit, size, self._handle, here)

    def launch(
        self,
        values: list[Any],
        stream: int,
        grid: Dim,
        block: Dim,
        cluster: Dim | None,
        shared: int,
    ) -> None:
        """Raises what cuda.core raises."""
        from cuda import core

        clusters = grid if cluster is None else _in_clusters(grid, cluster)
        config = core.LaunchConfig(clusters, cluster, block, shared)
        core.launch(_core_stream(stream), config, self.core, *values)

    def timed(self, values: Sequence[Any], shape: Shape) -> int:
        """Launch with these ctypes values, wait, and return the kernel's nanoseconds.

        This calls the driver directly, because cuda.core's errors do not carry the CUresult.
        """
        function = call("cuModuleGetFunction", self._module, self.symbol.encode())
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        launch = *shape.grid, *shape.block, shape.shared_memory, 0, ctypes.addressof(table), 0
        with contextlib.ExitStack() as stack:
            start, end = events = [call("cuEventCreate", 0) for _ in range(2)]
            for event in events:
                stack.callback(call, "cuEventDestroy", event)
            call("cuEventRecord", start, 0)
            call("cuLaunchKernel", function, *launch)
            call("cuEventRecord", end, 0)
            call("cuEventSynchronize", end)
            return round(float(call("cuEventElapsedTime", start, end)) * 1e6)


def function_of(kernel: int) -> int:
    """The CUfunction of a CUkernel in the current context, by which a graph knows it."""
    return int(call("cuKernelGetFunction", kernel))


def parameters(query: str, handle: Any) -> list[tuple[int, int]]:
    """Each parameter's offset and size. The driver gives no count, so we ask until it fails."""
    found: list[tuple[int, int]] = []
    try:
        while True:
            found.append(call(query, handle, len(found)))
    except DriverError as error:
        if error.code != _INVALID_VALUE:
            raise
    return found


def _in_clusters(grid: Dim, cluster: Dim) -> tuple[int, ...]:
    """CUDA C++ counts a grid in blocks, and cuda.core in clusters."""
    blocks, each = ((*((d,) if isinstance(d, int) else d), 1, 1)[:3] for d in (grid, cluster))
    if any(size < 1 or count % size for count, size in zip(blocks, each, strict=True)):
        raise ValueError(f"the grid {grid} is not a whole number of clusters {cluster}")
    return tuple(count // size for count, size in zip(blocks, each, strict=True))


@lru_cache(maxsize=64)
def _core_stream(handle: int) -> Any:
    from cuda import core

    return core.Stream.from_handle(handle)
