"""A code identity for each kernel that Triton loads."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from identity.integrations.cubins import Loaded


def attach(triton: Any, undo: ExitStack) -> None:
    hooks, loaded = triton.knobs.runtime.kernel_load_end_hook, Loaded(undo)

    def note(_: int, function: int, symbol: str, files: Mapping[str, str], *__: object) -> None:
        for name, path in files.items():
            if name.endswith(".cubin"):
                loaded.note(function, symbol, path)

    hooks.add(note)
    undo.callback(hooks.remove, note)
