"""PyTorch's numeric policy: the global settings that choose its kernels and their rounding."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, cast

import attrs

from identity import settings, torch_internals
from identity.errors import CaptureError
from identity.records import or_unknown, record


def _setting(
    name: str, answer: type, *arguments: str, shown: Callable[[Any], Any] = lambda value: value
) -> Any:
    """A field that one of PyTorch's getters fills."""
    find = partial(torch_internals.setting, name, answer, *arguments)
    return attrs.field(metadata={**or_unknown().metadata, "find": find, "shown": shown})


def _variable(name: str) -> Any:
    find = partial(settings.native, name)
    return attrs.field(metadata={"find": find, "shown": lambda value: value and os.fsdecode(value)})


def _precision(precision: str) -> str:
    # PyTorch's default is "none", which means IEEE.
    return "ieee" if precision == "none" else precision


@record("identity.torch-numerics")
class TorchNumerics:
    # The allow_tf32 getters raise once a program has used the newer fp32_precision settings.
    matmul_precision: str | None = _setting(
        "fp32_precision_getter", str, "cuda", "matmul", shown=_precision
    )
    conv_precision: str | None = _setting(
        "fp32_precision_getter", str, "cuda", "conv", shown=_precision
    )
    rnn_precision: str | None = _setting(
        "fp32_precision_getter", str, "cuda", "rnn", shown=_precision
    )
    # Each is a pair: whether reduced precision is allowed, and whether split-K is.
    fp16_reduced_reduction: tuple[bool, bool] | None = _setting(
        "cublas_allow_fp16_reduced_precision_reduction", tuple
    )
    bf16_reduced_reduction: tuple[bool, bool] | None = _setting(
        "cublas_allow_bf16_reduced_precision_reduction", tuple
    )
    fp16_accumulation: bool | None = _setting("cublas_allow_fp16_accumulation", bool)
    deterministic: bool | None = _setting("deterministic_algorithms", bool)
    cudnn: bool | None = _setting("cudnn_enabled", bool)
    cudnn_benchmark: bool | None = _setting("cudnn_benchmark", bool)
    cudnn_deterministic: bool | None = _setting("cudnn_deterministic", bool)
    flash_attention: bool | None = _setting("flash_sdp_enabled", bool)
    efficient_attention: bool | None = _setting("mem_efficient_sdp_enabled", bool)
    cudnn_attention: bool | None = _setting("cudnn_sdp_enabled", bool)
    math_attention: bool | None = _setting("math_sdp_enabled", bool)
    math_attention_reduced_reduction: bool | None = _setting(
        "math_sdp_allow_fp16_bf16_reduction", bool
    )
    blas_library: str | None = _setting(
        "blas_preferred_backend", str, shown=lambda library: library.name
    )
    cublas_workspace: str | None = _variable("CUBLAS_WORKSPACE_CONFIG")
    revision: int = 1

    @classmethod
    def current(cls) -> "TorchNumerics":
        """A setting that this PyTorch does not show is None; `problem` says why."""
        values: list[Any] = [read and shown(read()) for read, shown, _ in _getters().values()]
        return cls(*values)


class _Getter(NamedTuple):
    read: Callable[[], Any] | None
    shown: Callable[[Any], Any]
    problem: str | None = None


@cache
def _getters() -> dict[str, _Getter]:
    found = {}
    for field in attrs.fields(cast(Any, TorchNumerics)):
        if "find" in field.metadata:
            try:
                found[field.name] = _Getter(field.metadata["find"](), field.metadata["shown"])
            except CaptureError as error:
                found[field.name] = _Getter(None, field.metadata["shown"], str(error))
    return found


def problem() -> str | None:
    """Why a setting is unknown, if one is."""
    return next((getter.problem for getter in _getters().values() if getter.problem), None)


def readers() -> list[Callable[[], object]]:
    """While each of these returns what it did before, and does not raise, nothing has changed."""
    exact = {name: getter.read for name, getter in _getters().items() if getter.read}
    try:
        # These two are ten times as quick as the three precisions, and raise unless they agree.
        quick = [
            torch_internals.setting(f"{name}_allow_tf32", bool) for name in ("cublas", "cudnn")
        ]
        for read in quick:
            read()
    except (CaptureError, RuntimeError):
        return list(exact.values())
    return quick + [read for name, read in exact.items() if not name.endswith("_precision")]
