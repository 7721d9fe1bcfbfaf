"""Registers each kernel that Triton loads, and says which files Triton compiles with."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from identity import torch_internals
from identity.integrations.loads import harmlessly, variant_of
from identity.patching import replace, wrap
from identity.runtime import registry
from identity.runtime.registry import Loaded, Loader

_AUTOTUNER = os.path.join("triton", "runtime", "autotuner.py")


def attach(triton: Any, undo: ExitStack) -> None:
    hooks = triton.knobs.runtime.kernel_load_end_hook
    variants: dict[str, str] = {}  # by Triton's hash, which is all that its hook gives

    def compiled(original: Callable[..., None], kernel: Any, *rest: Any, **keywords: Any) -> None:
        original(kernel, *rest, **keywords)
        with suppress(Exception):  # A kernel that is made from IR has no function, nor a variant.
            variants[kernel.hash] = _variant(kernel)

    def on_load(*arguments: Any) -> None:
        with harmlessly("Triton"):
            _, function, symbol, files, key = arguments[:5]
            for name, path in files.items():
                if name.endswith(".cubin"):
                    register(Loader.TRITON, function, symbol, path, variants.get(key))

    wrap(undo, triton.compiler.CompiledKernel, "__init__", compiled)
    replace(undo, registry, "find_tools", partial(_tools, triton))
    hooks.add(on_load)
    undo.callback(registry.forget, Loader.TRITON)
    undo.callback(hooks.remove, on_load)

    def on_unload(_: int, function: int, symbol: str, *rest: Any) -> None:
        unloading(function, symbol)

    # Triton 3.6 never unloads a kernel, and has no such hook.
    if (unloads := getattr(triton.knobs.runtime, "kernel_unload_hook", None)) is not None:
        unloads.add(on_unload)
        undo.callback(unloads.remove, on_unload)


def register(
    loader: Loader, function: int, symbol: str, path: str, variant: str | None = None
) -> None:
    cubin = None
    with suppress(OSError):  # The kernel's code is then unknown.
        cubin = Path(path).read_bytes()
    registry.add((function, symbol), Loaded(loader, cubin))
    callers = _callers()
    if loader is Loader.INDUCTOR or torch_internals.is_inductor_load(callers):
        # Inductor gives one name to the kernels of many graphs, so they have no variant.
        if not torch_internals.is_inductor_trial(callers):
            registry.add_kernel(Loader.INDUCTOR, symbol, cubin, tuned=True)
    else:
        tuned = any(name.startswith("Autotuner.") for name in callers.get(_AUTOTUNER, ()))
        registry.add_kernel(loader, symbol, cubin, tuned=tuned, variant=variant)


def unloading(function: int, symbol: str) -> None:
    if unloads := sys.modules.get("identity.graph.guard.unloads"):  # A capture imports it.
        unloads.note(function, symbol)


def _callers() -> Mapping[str, list[str]]:
    """The functions on this thread's stack, by the last three parts of their file's path."""
    callers: dict[str, list[str]] = {}
    frame = sys._getframe().f_back
    while frame:
        file = os.sep.join(frame.f_code.co_filename.rsplit(os.sep, 3)[-3:])
        callers.setdefault(file, []).append(frame.f_code.co_qualname)
        frame = frame.f_back
    return callers


def _variant(kernel: Any) -> str:
    """All that selects a kernel's code, but for its body and the tools that compile it."""
    source, jitted = kernel.src, kernel.src.fn
    # The metadata also holds what the compiler worked out, which changes with the body.
    options = sys.modules["triton.backends.nvidia.compiler"].CUDAOptions.__dataclass_fields__
    return variant_of(
        os.path.basename(jitted.fn.__code__.co_filename),
        jitted.fn.__qualname__,
        source.signature,
        source.constants,
        source.attrs,
        # Triton bakes in the globals that a kernel reads, and one of them may be the rank.
        sorted((name, repr(value)) for (name, _), (value, _) in jitted.used_global_vals.items()),
        kernel.metadata.target,
        [getattr(kernel.metadata, name, None) for name in options if name != "extern_libs"],
    )


def _tools(triton: Any) -> dict[str, str]:
    """This follows the rules of Triton's knobs, since reading one of them starts a process."""
    knobs, folder = triton.knobs.nvidia, Path(triton.__file__).parent / "backends" / "nvidia"

    def chosen(knob: str) -> str | None:
        value = vars(knobs).get(knob, os.environ.get(f"TRITON_{knob.upper()}_PATH"))
        return os.fspath(value) if value else None

    libdevice = vars(knobs).get("libdevice_path", os.environ.get("TRITON_LIBDEVICE_PATH"))
    tools = {"libdevice": os.fspath(libdevice or folder / "lib" / "libdevice.10.bc")}
    inductors = torch_internals.inductor_ptxas()
    for name in "ptxas", "ptxas-blackwell":
        if (knob := name.replace("-", "_")) not in vars(type(knobs)):
            continue
        choice = chosen(knob)
        # Inductor sets the variable only when it compiles, which a run with a warm cache does not.
        if name == "ptxas" and inductors and choice in (None, inductors):
            tools["ptxas-inductor"], choice = inductors, None
        if path := (choice and shutil.which(choice)) or shutil.which(folder / "bin" / name):
            tools[name] = os.fspath(path)
    return tools
