"""torch.compile: a code identity for its kernels, and no alarm for what it checks itself."""

from contextlib import ExitStack
from typing import Any

from identity import torch_internals
from identity.integrations.loads import harmlessly
from identity.integrations.triton import register
from identity.runtime import registry
from identity.runtime.registry import Loader


def attach_launcher(launcher: Any, undo: ExitStack) -> None:
    """The static launcher loads Triton's cubins without calling Triton's hooks."""
    undo.callback(registry.forget, Loader.INDUCTOR)
    torch_internals.hook_inductor_loads(launcher, undo, _register)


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
