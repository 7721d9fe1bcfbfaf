"""torch.compile: a code identity for its kernels, and no alarm for what it checks itself."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from identity import torch_internals
from identity.integrations.loads import harmlessly
from identity.integrations.triton.loads import register, unloading
from identity.patching import wrap
from identity.runtime import registry
from identity.runtime.registry import Loader


def attach_launcher(launcher: Any, undo: ExitStack) -> None:
    """The static launcher loads Triton's cubins without calling Triton's hooks."""
    undo.callback(registry.forget, Loader.INDUCTOR)
    torch_internals.hook_inductor_loads(launcher, undo, _register)
    torch_internals.hook_inductor_unloads(launcher, undo, unloading)
    wrap(undo, launcher.StaticallyLaunchedTritonKernel, "load_kernel", _check_file, "self")


def _check_file(original: Callable[..., None], kernel: Any, *rest: Any, **keywords: Any) -> None:
    """The kernel still has the bytes that the store gave, but the driver is given a path."""
    cubin, path = getattr(kernel, "cubin_raw", None), getattr(kernel, "cubin_path", None)
    if cubin and path and is_triton_ours():
        from identity.integrations.triton import files

        (kernel.cubin_path,) = files.place(kernel.hash, {os.path.basename(path): cubin}).values()
    original(kernel, *rest, **keywords)


def is_triton_ours() -> bool:
    """Whether Triton is installed, and compiles for CUDA through our store."""
    store = sys.modules.get("identity.integrations.triton.store")
    return bool(store and store.is_attached and not sys.modules["torch"].version.hip)


def _register(function: int, symbol: str, path: str) -> None:
    with harmlessly("PyTorch"):
        register(Loader.INDUCTOR, function, symbol, path)


def attach_graphs(trees: Any, undo: ExitStack) -> None:
    torch_internals.hook_inductor_captures(trees, undo, _exempt_static_inputs)


def _exempt_static_inputs(graph: Any, starts: set[int]) -> None:
    """Inductor replays a graph only if its static inputs, such as weights, are where they were.

    They need not be the same tensors: a new key-value cache often lands on the last one's address.
    """
    if guard := getattr(graph, "guard", None):
        guard.exempt(starts)
