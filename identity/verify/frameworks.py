"""What differs between code that takes plain device arrays, PyTorch tensors or CuPy arrays."""

import contextlib
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from identity import graph
from identity.cuda.buffers import DeviceArray
from identity.cuda.streams import Stream
from identity.verify.probes import HostArray


class Framework(NamedTuple):
    stream: Any
    current: Callable[[], contextlib.AbstractContextManager[object]]  # makes `stream` current
    capture: Callable[[], contextlib.AbstractContextManager[Any]]
    empty: Callable[[Sequence[int], str], Any]
    address: Callable[[Any], int]
    dense: Callable[[Any], Any]  # the array's values in C order; None if it is no device array
    to_numpy: Callable[[Any], Any]  # for what a reference returns that is no device array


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
    )


def pytorch() -> Framework:
    import torch

    from identity.graph.torch import capture

    stream = torch.cuda.Stream()

    def dense(value: Any) -> Any:
        on_device = isinstance(value, torch.Tensor) and value.is_cuda
        return value.detach().resolve_neg().contiguous() if on_device else None

    def to_numpy(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return (value.double() if value.is_floating_point() else value).numpy(force=True)

    return Framework(
        stream,
        current=lambda: torch.cuda.stream(stream),
        capture=lambda: capture(stream=stream),
        empty=lambda shape, dtype: torch.empty(shape, dtype=getattr(torch, dtype), device="cuda"),
        address=lambda tensor: tensor.data_ptr(),
        dense=dense,
        to_numpy=to_numpy,
    )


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
