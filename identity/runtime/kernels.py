"""Launching a loaded kernel through cuda.core, on any framework's arrays and streams."""

import ctypes
import struct
import sys
import weakref
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from identity.cuda import device
from identity.cuda.demangling import Type, prototype
from identity.cuda.driver import api, call
from identity.errors import DriverError, InputError
from identity.policies.routes import Route

if TYPE_CHECKING:
    from identity.runtime.modules import Module

Dim = int | Sequence[int]

_INVALID_VALUE = 1
_SHARED_WITHOUT_ASKING = 48 * 1024
_FLOATS = {2: "<e", 4: "<f", 8: "<d"}
# By the format letter of Python's buffer protocol, which NumPy's and ctypes' scalars speak.
_BUFFER_TYPES = {
    **dict.fromkeys("bhilq", Type.INT),
    **dict.fromkeys("?BHILQ", Type.UNSIGNED),
    **dict.fromkeys("efd", Type.FLOAT),
    "P": Type.POINTER,
}


class Note(NamedTuple):
    """What the driver will not know about a captured launch."""

    types: tuple[Type, ...]
    route: Route | None


class Notebook:
    """Collects a Note for each graph node that one of our kernels adds, until it is closed."""

    def __init__(self) -> None:
        self.notes: dict[int, Note] = {}
        _notebooks.add(self)

    def close(self) -> None:
        _notebooks.discard(self)


_notebooks: weakref.WeakSet[Notebook] = weakref.WeakSet()


class Kernel:
    def __init__(self, module: "Module", handle: Any) -> None:
        self.module = module
        self.symbol: str = call("cuKernelGetName", handle).decode()
        self._handle = handle
        self._shared_memory = 0

    @property
    def name(self) -> str:
        return prototype(self.symbol).name

    @cached_property
    def core(self) -> Any:
        """The cuda.core Kernel, for its attributes and occupancy."""
        from cuda import core

        return core.Kernel.from_handle(int(self._handle))

    @cached_property
    def _parameters(self) -> list[tuple[int, Type]]:
        sizes = [size for _, size in layout("cuKernelGetParamInfo", self._handle)]
        return list(zip(sizes, types_of(self.symbol, len(sizes)), strict=True))

    def __call__(
        self,
        *arguments: Any,
        grid: Dim,
        block: Dim,
        shared_memory: int = 0,
        cluster: Dim | None = None,
        stream: Any = None,
        route: Route | None = None,
    ) -> None:
        """Launch `grid` blocks on `stream`, by default the current one of the arrays' framework.

        An argument is a PyTorch tensor, a CuPy array, a cuda.core buffer, an address or a number.
        Numbers are converted to the size of their parameter. Raises InputError if one cannot be.
        """
        from cuda import core

        self.module.require_loaded()
        if len(arguments) != len(self._parameters):
            count = len(self._parameters)
            raise InputError(f"{self.name} takes {count} arguments, not {len(arguments)}")
        if not isinstance(route, Route | None):
            raise InputError(f"route is a {type(route).__name__}, not an identity.policies.Route")
        values, types = [], []
        for index, (argument, parameter) in enumerate(
            zip(arguments, self._parameters, strict=True)
        ):
            try:
                value, kind = convert(argument, *parameter)
            except (TypeError, OverflowError) as error:
                raise InputError(f"argument {index} of {self.name}: {error}") from None
            values.append(value)
            types.append(kind)
        handle = current_stream(arguments) if stream is None else stream_handle(stream)
        if shared_memory > self._shared_memory:
            self._allow(shared_memory)
        try:
            clusters = grid if cluster is None else _in_clusters(grid, cluster)
            config = core.LaunchConfig(clusters, cluster, block, shared_memory)
            core.launch(_core_stream(handle), config, self.core, *values)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.name} cannot be launched: {error}") from error
        except Exception as error:  # cuda.core's CUDAError is private
            shape = f"grid {grid}, block {block} and {shared_memory} bytes of shared memory"
            raise DriverError(f"{self.name} cannot be launched with {shape}: {error}") from error
        if _notebooks:
            for node in capture_info(handle).frontier:
                for notebook in list(_notebooks):
                    notebook.notes[int(node)] = Note(tuple(types), route)

    def _allow(self, shared_memory: int) -> None:
        if shared_memory + self.core.attributes.shared_size_bytes > _SHARED_WITHOUT_ASKING:
            limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            here = call("cuDeviceGet", device.current_ordinal())
            try:
                call("cuKernelSetAttribute", limit, shared_memory, self._handle, here)
            except DriverError as error:
                raise InputError(
                    f"the device cannot give {self.name} {shared_memory} bytes of shared memory"
                ) from error
        self._shared_memory = shared_memory

    def __repr__(self) -> str:
        return f"<Kernel {self.name} of {self.module.artifact.name}>"


def convert(argument: Any, size: int, declared: Type) -> tuple[Any, Type]:
    """A value for cuda.core, and its type. Raises TypeError or OverflowError if it does not fit.

    Whatever fits in eight bytes becomes the integer with the same bits, of which the driver
    copies as many as the parameter has.
    """
    if (address := _address(argument)) is not None:
        given, raw = Type.POINTER, address.to_bytes(8, "little")
    elif type(argument) is float or (type(argument) is int and declared is Type.FLOAT):
        if size not in _FLOATS:
            raise TypeError(f"it takes {size} bytes, and no float has that size")
        given, raw = Type.FLOAT, struct.pack(_FLOATS[size], argument)
    elif isinstance(argument, int):
        signed = declared is Type.INT or (argument < 0 and declared is Type.OPAQUE)
        given, raw = Type.INT, argument.to_bytes(size, "little", signed=signed)
    elif type(argument).__name__.startswith("TensorMapDescriptor"):
        return argument, Type.OPAQUE
    else:
        try:
            view = memoryview(argument)
        except TypeError:
            raise TypeError(f"a {type(argument).__name__} cannot be passed to a kernel") from None
        if view.ndim and not isinstance(argument, bytes | ctypes.Array):
            raise TypeError("it is an array in host memory; copy it to the device")
        scalar = not view.ndim and _BUFFER_TYPES.get(view.format.lstrip("<=@"))
        given, raw = scalar or Type.OPAQUE, view.tobytes()
    if len(raw) != size:
        raise TypeError(f"it takes {size} bytes, and this {type(argument).__name__} has {len(raw)}")
    if Type.OPAQUE not in (given, declared) and (given is Type.FLOAT) != (declared is Type.FLOAT):
        raise TypeError(f"it is declared as {declared}, and was given as {given}")
    kind = given if declared is Type.OPAQUE else declared
    return (int.from_bytes(raw, "little", signed=True) if size <= 8 else argument), kind


def _address(argument: Any) -> int | None:
    if argument is None:
        return 0
    if hasattr(argument, "data_ptr"):
        if not (argument.is_cuda or argument.is_pinned()):
            raise TypeError(f"the tensor is on {argument.device}; move it to the GPU")
        return int(argument.data_ptr())
    if hasattr(argument, "__cuda_array_interface__"):
        return int(argument.__cuda_array_interface__["data"][0])
    if hasattr(argument, "memory_resource"):  # a cuda.core Buffer
        return int(argument.handle)
    return int(argument) if isinstance(argument, api().CUdeviceptr) else None


def _in_clusters(grid: Dim, cluster: Dim) -> tuple[int, ...]:
    """CUDA C++ counts a grid in blocks, and cuda.core in clusters."""
    blocks, each = ((*((d,) if isinstance(d, int) else d), 1, 1)[:3] for d in (grid, cluster))
    if any(size < 1 or count % size for count, size in zip(blocks, each, strict=True)):
        raise ValueError(f"the grid {grid} is not a whole number of clusters {cluster}")
    return tuple(count // size for count, size in zip(blocks, each, strict=True))


def layout(query: str, handle: Any) -> list[tuple[int, int]]:
    """The offset and size of each parameter. The driver has no count, only an index too far."""
    found: list[tuple[int, int]] = []
    try:
        while True:
            found.append(call(query, handle, len(found)))
    except DriverError as error:
        if error.code != _INVALID_VALUE:
            raise
    return found


def types_of(symbol: str, count: int) -> tuple[Type, ...]:
    declared = prototype(symbol).parameters
    return declared if declared and len(declared) == count else (Type.OPAQUE,) * count


def stream_handle(stream: Any) -> int:
    """The driver's handle for a PyTorch, CuPy, cuda.core or raw stream."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, int | api().CUstream):
        return int(stream)
    raise InputError(f"a {type(stream).__name__} is not a CUDA stream")


def current_stream(arguments: Sequence[Any] = ()) -> int:
    """CuPy's current stream for its arrays; else PyTorch's, CuPy's or the default stream."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    on_cupy = cupy and any(isinstance(argument, cupy.ndarray) for argument in arguments)
    if torch and torch.cuda.is_initialized() and not on_cupy:
        return int(torch._C._cuda_getCurrentRawStream(torch.cuda.current_device()))
    return int(cupy.cuda.get_current_stream().ptr) if cupy else 0


@lru_cache(maxsize=64)
def _core_stream(handle: int) -> Any:
    from cuda import core

    return core.Stream.from_handle(handle)


class CaptureInfo(NamedTuple):
    graph: Any | None  # None unless the stream is capturing, and nothing has gone wrong
    frontier: Sequence[Any]  # the nodes that the stream's next work would depend on


def capture_info(stream: int) -> CaptureInfo:
    # CUDA 12 keeps the plain name for a version that fails on edges that carry data.
    name = "cuStreamGetCaptureInfo"
    status, _, graph, frontier, *_ = call(name + "_v3" * hasattr(api(), name + "_v3"), stream)
    active = status == api().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    return CaptureInfo(graph, frontier) if active else CaptureInfo(None, ())
