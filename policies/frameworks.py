"""The frameworks' settings that can change results, but that no graph's guard needs to check.

They are read on a thread of ours while the program runs, so reading must change nothing.
"""

import enum
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from identity.settings import native
from identity.torch_internals import binding

PRECISION_SETTERS = (
    "_set_fp32_precision_setter",
    "_set_float32_matmul_precision",
    "_set_cublas_allow_tf32",
    "_set_cudnn_allow_tf32",
)

# Options come and go with each release of JAX, so they are chosen by the words in their names.
_JAX_NUMERIC = re.compile(
    "precision|x64|f16|dtype_promotion|softmax|scan_reductions|prng_impl|custom_prng|threefry|"
    "seed_offset|gumbel|optimization|memory_fitting|remat_pass|disable_jit|enable_pgle|shardy|"
    "ragged_dot|cusparse|magma|use_mosaic_gpu"
)

# The value that the program last gave to each of PyTorch's setters under install(). It stands in
# for a getter that does not exist, or that is not safe to call.
given: dict[str, Any] = {}
_on_main_thread: dict[str, Any] = {}  # what each getter last gave there


class Setting(NamedTuple):
    read: Callable[[], object]
    setters: tuple[str, ...] = ()  # PyTorch's C++ functions that can change it


def imported(name: str) -> Any:
    """The module, or None unless the program has finished importing it."""
    try:  # To ask a lazy module for an attribute would import it.
        namespace = object.__getattribute__(sys.modules[name], "__dict__")
    except (KeyError, AttributeError):
        return None
    is_running = getattr(namespace.get("__spec__"), "_initializing", False)
    return sys.modules.get(name) if "__version__" in namespace and not is_running else None


def settings() -> dict[str, str]:
    """Those of the frameworks that are imported. One that cannot be read is left out."""
    found: dict[str, str] = {}
    for name, find in ("jax", of_jax), ("numpy", _of_numpy), ("torch", _all_of_torch):
        with suppress(Exception):
            if module := imported(name):
                found.update(read(find(module)))
    return dict(sorted(found.items()))


def read(some: Mapping[str, Setting]) -> Iterator[tuple[str, str]]:
    for name, setting in some.items():
        try:
            value = setting.read()
        except Exception:
            continue
        yield name, as_text(value)


def as_text(value: object) -> str:
    if isinstance(value, enum.Enum):
        return value.name.lower()
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "default"
    return "default" if value is None else str(value)


def precision(name: str) -> str:
    # PyTorch's default is "none", which means IEEE.
    return "ieee" if name == "none" else name


def of_torch(torch: Any) -> dict[str, Setting]:
    """Those that the program can change."""
    found = {
        name: Setting(binding(f"_get_{name}"), (f"_set_{name}",))
        for name in (
            "cpu_allow_fp16_reduced_precision_reduction",
            "deterministic_fill_uninitialized_memory",
            "mkldnn_deterministic",
            "mkldnn_enabled",
            "nnpack_enabled",
            "qengine",
        )
    }
    for operation in "conv", "matmul", "rnn":
        found[f"mkldnn_{operation}_precision"] = Setting(
            partial(_mkldnn_precision, operation), PRECISION_SETTERS
        )
    found["default_dtype"] = Setting(
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        ("_set_default_dtype", "_set_default_tensor_type"),
    )
    found["flush_denormal"] = Setting(
        partial(given.get, "set_flush_denormal", False), ("set_flush_denormal",)
    )
    # OpenMP keeps a count for each thread, and PyTorch sets its pools up for a new one that asks.
    found["num_threads"] = Setting(
        partial(_as_main_thread, "get_num_threads"), ("set_num_threads",)
    )
    return {f"torch {name}": setting for name, setting in found.items()}


def of_jax(jax: Any) -> dict[str, Setting]:
    """As they are for the whole process, whatever a `with` has made of them for one thread."""
    return {
        name: Setting(getattr(holder, "get_global", None) or partial(getattr, holder, "value"))
        for option, holder in jax.config._value_holders.copy().items()
        if (name := jax_name(option))
    }


def jax_name(option: str) -> str | None:
    """Our name for one of JAX's options, if it can change results."""
    return f"jax {option.removeprefix('jax_')}" if _JAX_NUMERIC.search(option) else None


def _of_numpy(numpy: Any) -> dict[str, Setting]:
    core = sys.modules.get("numpy._core._multiarray_umath") or numpy.core._multiarray_umath
    used = tuple(filter(core.__cpu_features__.get, core.__cpu_dispatch__))
    return {"numpy cpu_features": Setting(lambda: used or "baseline")}


def _all_of_torch(torch: Any) -> dict[str, Setting]:
    return {**of_torch(torch), "torch cpu_capability": Setting(partial(_cpu_capability, torch))}


def _mkldnn_precision(operation: str) -> str:
    return precision(binding("_get_fp32_precision_getter")("mkldnn", operation))


def _as_main_thread(getter: str) -> Any:
    """Raises KeyError if the main thread has never asked."""
    if threading.get_ident() == threading.main_thread().ident:
        _on_main_thread[getter] = binding(getter)()
    return _on_main_thread[getter]


def _cpu_capability(torch: Any) -> object:
    """PyTorch reads ATEN_CPU_CAPABILITY once, when it is first asked.

    The program may be about to set that, so another thread works out what the answer would be.
    """
    with suppress(KeyError):
        return _as_main_thread("_get_cpu_capability")
    if os.uname().machine != "x86_64":
        return binding("_get_cpu_capability")()
    if (asked := native("ATEN_CPU_CAPABILITY")()) in (b"default", b"avx2", b"avx512"):
        return os.fsdecode(asked).upper()
    has = torch.cpu.get_capabilities().get
    if all(map(has, ("avx512_vl", "avx512_bw", "avx512_dq", "fma3"))):
        return "AVX512"
    return "AVX2" if has("avx2") and has("fma3") else "DEFAULT"
