"""From any framework's arrays and Python's numbers to a kernel's parameters."""

import ctypes
import struct
import sys
from collections.abc import Sequence
from typing import Any

from identity import torch_internals
from identity.cuda import buffers
from identity.cuda.demangling import FLOAT_FORMATS, Type

# By the format letter of Python's buffer protocol, which NumPy's and ctypes' scalars speak.
_BUFFER_TYPES = {
    **dict.fromkeys("bhilq", Type.INT),
    **dict.fromkeys("?BHILQ", Type.UNSIGNED),
    **dict.fromkeys("efd", Type.FLOAT),
    "P": Type.POINTER,
}


def convert(argument: Any, size: int, declared: Type) -> tuple[Any, Type]:
    """A value for cuda.core, and its type. Raises TypeError or OverflowError if it does not fit.

    Whatever fits in eight bytes becomes the integer with the same bits, of which the driver
    copies as many as the parameter has.
    """
    if (address := _address(argument)) is not None:
        given, raw = Type.POINTER, address.to_bytes(8, "little")
    elif type(argument) is float or (type(argument) is int and declared is Type.FLOAT):
        if size not in FLOAT_FORMATS:
            raise TypeError(f"it takes {size} bytes, and no float has that size")
        given, raw = Type.FLOAT, struct.pack(FLOAT_FORMATS[size], argument)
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
    return int(argument) if buffers.is_pointer(argument) else None


def current_stream(arguments: Sequence[Any] = ()) -> int:
    """CuPy's current stream for its arrays; else PyTorch's, CuPy's or the default stream."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    on_cupy = cupy and any(isinstance(argument, cupy.ndarray) for argument in arguments)
    if torch and torch.cuda.is_initialized() and not on_cupy:
        return int(torch_internals.raw_stream()(torch.cuda.current_device()))
    return int(cupy.cuda.get_current_stream().ptr) if cupy else 0
