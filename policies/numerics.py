"""PyTorch's numeric policy: the global settings that choose its kernels and their rounding."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import attrs
import torch

from identity.records import record


def _setting(getter: str, *arguments: str, shown: Callable[[Any], Any] | None = None) -> Any:
    """A field that one of PyTorch's C++ getters fills.

    The properties in torch.backends end in the same getters, but take ten times as long, and
    a guard reads them all before every replay.
    """
    read = getattr(torch._C, f"_get_{getter}")
    read = partial(read, *arguments) if arguments else read
    return attrs.field(metadata={"read": read, "shown": shown})


def _variable(name: str) -> Any:
    # os.environ.get raises and catches a KeyError for a variable that is not set: 0.8 us.
    read = partial(vars(os.environ)["_data"].get, name.encode())
    return attrs.field(metadata={"read": read, "shown": lambda value: value and os.fsdecode(value)})


def _precision(precision: str) -> str:
    return "ieee" if precision == "none" else precision  # "none" is how it starts out


@record("identity.torch-numerics")
class TorchNumerics:
    # The allow_tf32 getters raise once a program has used the newer fp32_precision settings.
    matmul_precision: str = _setting("fp32_precision_getter", "cuda", "matmul", shown=_precision)
    conv_precision: str = _setting("fp32_precision_getter", "cuda", "conv", shown=_precision)
    rnn_precision: str = _setting("fp32_precision_getter", "cuda", "rnn", shown=_precision)
    # Each is a pair: whether reduced precision is allowed, and whether split-K is.
    fp16_reduced_reduction: tuple[bool, bool] = _setting(
        "cublas_allow_fp16_reduced_precision_reduction"
    )
    bf16_reduced_reduction: tuple[bool, bool] = _setting(
        "cublas_allow_bf16_reduced_precision_reduction"
    )
    fp16_accumulation: bool = _setting("cublas_allow_fp16_accumulation")
    deterministic: bool = _setting("deterministic_algorithms")
    cudnn: bool = _setting("cudnn_enabled")
    cudnn_benchmark: bool = _setting("cudnn_benchmark")
    cudnn_deterministic: bool = _setting("cudnn_deterministic")
    flash_attention: bool = _setting("flash_sdp_enabled")
    efficient_attention: bool = _setting("mem_efficient_sdp_enabled")
    cudnn_attention: bool = _setting("cudnn_sdp_enabled")
    math_attention: bool = _setting("math_sdp_enabled")
    math_attention_reduced_reduction: bool = _setting("math_sdp_allow_fp16_bf16_reduction")
    blas_library: str = _setting("blas_preferred_backend", shown=lambda library: library.name)
    cublas_workspace: str | None = _variable("CUBLAS_WORKSPACE_CONFIG")
    revision: int = 1

    @classmethod
    def current(cls) -> "TorchNumerics":
        readings = ((field.metadata["read"](), field.metadata["shown"]) for field in _SETTINGS)
        return cls(*[shown(value) if shown else value for value, shown in readings])


_SETTINGS = [field for field in attrs.fields(cast(Any, TorchNumerics)) if field.metadata]


def readers() -> list[Callable[[], object]]:
    """While each of these returns what it did before, and does not raise, nothing has changed."""
    exact = [field.metadata["read"] for field in _SETTINGS]
    # Ten times as quick as the three precisions, and they raise unless they agree with those.
    quick = [torch._C._get_cublas_allow_tf32, torch._C._get_cudnn_allow_tf32]
    try:
        for read in quick:
            read()
    except RuntimeError:
        return exact
    return quick + exact[3:]
