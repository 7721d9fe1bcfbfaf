"""Registers each kernel that Triton loads."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from identity.runtime import registry
from identity.runtime.registry import Loaded, Loader


def attach(triton: Any, undo: ExitStack) -> None:
    hooks = triton.knobs.runtime.kernel_load_end_hook

    def on_load(_: int, function: int, symbol: str, files: Mapping[str, str], *__: object) -> None:
        for name, path in files.items():
            if name.endswith(".cubin"):
                register(Loader.TRITON, function, symbol, path)

    hooks.add(on_load)
    undo.callback(registry.forget, Loader.TRITON)
    undo.callback(hooks.remove, on_load)


def register(loader: Loader, function: int, symbol: str, path: str) -> None:
    cubin = None
    with suppress(OSError):  # The kernel's code is then unknown.
        cubin = Path(path).read_bytes()
    registry.add((function, symbol), Loaded(loader, cubin))
