"""What differs between code that takes plain device arrays, PyTorch tensors or CuPy arrays."""

import contextlib
import copy
import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

from identity import graph
from identity.cuda import buffers, contexts
from identity.cuda.buffers import DeviceArray
from identity.cuda.streams import Stream
from identity.errors import InputError
from identity.verify.probes import HostArray


class Memory(NamedTuple):
    """Reads and writes the memory that arrays lie in, by address."""

    wait: Callable[[], object]
    upload: Callable[[int, Any], object]
    download: Callable[[int, Any], object]
    fill: Callable[[int, int, int], object]


DEVICE = Memory(contexts.wait, buffers.upload, buffers.download, buffers.fill)
HOST = Memory(
    wait=lambda: None,
    upload=lambda address, array: ctypes.memmove(address, array.ctypes.data, array.nbytes),
    download=lambda address, into: ctypes.memmove(into.ctypes.data, address, into.nbytes),
    fill=ctypes.memset,
)


def _view(array: Any, shape: Sequence[int]) -> Any:
    return array.reshape(-1)[: math.prod(shape)].reshape(shape)


def _plain_view(array: DeviceArray, shape: Sequence[int]) -> DeviceArray:
    # The copy does not own the memory, which is freed with the original.
    view = copy.copy(array)
    view.shape, view.nbytes = tuple(shape), math.prod(shape) * array.dtype.itemsize
    return view


class Framework(NamedTuple):
    stream: Any
    current: Callable[[], contextlib.AbstractContextManager[object]]  # makes `stream` current
    capture: Callable[[], contextlib.AbstractContextManager[Any]]
    empty: Callable[[Sequence[int], str], Any]
    address: Callable[[Any], int]
    dense: Callable[[Any], Any]  # the array's values in C order; None if it is no device array
    to_numpy: Callable[[Any], Any]  # for what a reference returns that is no device array
    view: Callable[[Any, Sequence[int]], Any] = _view  # the start of an array, in another shape
    memory: Memory = DEVICE


def plain() -> Framework:
    stream = Stream()
    return Framework(
        stream,
        current=contextlib.nullcontext,
        capture=lambda: graph.capture(stream),
        empty=lambda shape, dtype: DeviceArray(shape, HostArray.zeros((), dtype).stored.dtype),
        address=lambda array: array.address,
        dense=lambda _: None,
        to_numpy=lambda value: value,
        view=_plain_view,
    )


def _empty_tensor(device: str, shape: Sequence[int], dtype: str) -> Any:
    import torch

    return torch.empty(shape, dtype=getattr(torch, dtype), device=device)


def _dense_tensor(device: str, value: Any) -> Any:
    import torch

    there = isinstance(value, torch.Tensor) and value.device.type == device
    return value.detach().resolve_neg().contiguous() if there else None


def pytorch() -> Framework:
    import torch

    from identity.graph.torch import capture

    stream = torch.cuda.Stream()

    def to_numpy(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return (value.double() if value.is_floating_point() else value).numpy(force=True)

    return Framework(
        stream,
        current=lambda: torch.cuda.stream(stream),
        capture=lambda: capture(stream=stream),
        empty=partial(_empty_tensor, "cuda"),
        address=lambda tensor: tensor.data_ptr(),
        dense=partial(_dense_tensor, "cuda"),
        to_numpy=to_numpy,
    )


def pytorch_on_cpu() -> Framework:
    def capture() -> NoReturn:
        raise InputError("code on CPU tensors cannot be captured")

    return Framework(
        stream=None,
        current=contextlib.nullcontext,
        capture=capture,
        empty=partial(_empty_tensor, "cpu"),
        address=lambda tensor: tensor.data_ptr(),
        dense=partial(_dense_tensor, "cpu"),
        to_numpy=lambda value: value,
        memory=HOST,
    )


def pytorch_cpu_build() -> str:
    """What picks the code that runs on CPU tensors, as a driver does on a GPU."""
    import torch

    return f"PyTorch {torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"


def cupy() -> Framework:
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)

    def empty(shape: Sequence[int], dtype: str) -> Any:
        # CuPy's dtypes are NumPy's, to which this package adds bfloat16.
        return cupy.empty(
            shape, import_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
        )

    return Framework(
        stream,
        current=lambda: stream,
        capture=lambda: graph.capture(stream),
        empty=empty,
        address=lambda array: array.data.ptr,
        dense=lambda value: (
            cupy.asarray(value, order="C") if isinstance(value, cupy.ndarray) else None
        ),
        to_numpy=lambda value: value,
    )


FRAMEWORKS = {"plain": plain, "torch": pytorch, "cupy": cupy}
