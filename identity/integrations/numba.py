"""Registers each kernel that numba-cuda loads, whether just compiled or from its disk cache."""

import inspect
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

from identity.cuda import images
from identity.cuda.symbols import without_counters
from identity.integrations.loads import harmlessly, variant_of
from identity.patching import Unrecognised, wrap
from identity.runtime import registry
from identity.runtime.registry import Loaded, Loader

_LENGTH = re.compile(r"\d+")
_ESCAPE = re.compile(r"_3c(locals|lambda)_3e")


def attach(cuda: Any, undo: ExitStack) -> None:
    if cuda.config.ENABLE_CUDASIM:  # The simulator loads nothing.
        return
    if getattr(cuda, "implementation", None) != "NVIDIA":
        raise Unrecognised("it is Numba's own CUDA target, and not numba-cuda")
    variants: dict[str, str] = {}  # by symbol; a kernel from the disk cache has none

    def compiled(original: Callable[..., None], kernel: Any, *rest: Any, **options: Any) -> None:
        original(kernel, *rest, **options)
        with suppress(Exception):
            variants[kernel.entry_name] = _variant(kernel, options)

    def get_function(original: Callable[..., Any], module: Any, name: str) -> Any:
        function = original(module, name)
        with harmlessly("Numba"):
            cubin = bytes(module.object_code.code)
            # The counter in a symbol may come again in a kernel that an earlier process cached.
            registry.add_kernel(Loader.NUMBA, _name(name), cubin, variant=variants.pop(name, None))
            handle = images.function_of(int(function.handle))
            registry.add((handle, name), Loaded(Loader.NUMBA, cubin))
        return function

    wrap(undo, cuda.dispatcher._Kernel, "__init__", compiled)
    wrap(undo, cuda.cudadrv.driver.CudaPythonModule, "get_function", get_function, "self", "name")
    undo.callback(registry.forget, Loader.NUMBA)


def _name(symbol: str) -> str:
    """The module and qualified name of the Python function, with which its symbol begins."""
    parts, at = [], len("_ZN")
    while symbol.startswith("_ZN") and (length := _LENGTH.match(symbol, at)):
        at = length.end() + int(length[0])
        parts.append(_ESCAPE.sub(r"<\1>", symbol[length.end() : at]))
    return ".".join(parts) or without_counters(symbol)


def _variant(kernel: Any, options: dict[str, Any]) -> str:
    # Numba bakes in the variables that a kernel reads, and one of them may be the rank.
    outer = inspect.getclosurevars(kernel.py_func)
    names = kernel.py_func.__code__.co_names
    values = [
        _attributes(value, names) if isinstance(value, ModuleType) else _value(value)
        for value in (*outer.nonlocals.values(), *outer.globals.values())
    ]
    # The symbol holds the types of the arguments, the compiler's flags and the architecture.
    return variant_of(without_counters(kernel.entry_name), sorted(options.items()), values)


def _attributes(module: ModuleType, names: tuple[str, ...]) -> list[object]:
    found = [vars(module)[name] for name in names if name in vars(module)]
    return [_value(value) for value in found if not callable(value)]


def _value(value: Any) -> object:
    return value.tobytes() if hasattr(value, "__array_interface__") else value  # repr abbreviates.
