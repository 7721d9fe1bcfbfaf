"""Frameworks that build with nvcc and ninja get the launcher, unless the user has chosen one.

We change their ninja files and not their variables, which a report and other threads would see.
"""

import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from identity import settings
from identity.patching import wrap
from identity.torch_internals import extensions as torch_extensions


def attach_torch(module: ModuleType, undo: ExitStack) -> None:
    def write(original: Callable[[str, str], None], path: str, text: str) -> None:
        nvcc = torch_extensions.nvcc(module)
        if nvcc and str(path).endswith(".ninja") and "PYTORCH_NVCC" not in os.environ:
            # `load_inline` writes its sources beside the ninja file.
            text = _with_variable(text, "nvcc", _launcher(os.path.dirname(path), nvcc))
        original(path, text)

    wrap(undo, module, torch_extensions.WRITE_FILE, write, "filename", "new_content")


def attach_flashinfer(module: ModuleType, undo: ExitStack) -> None:
    def generate(original: Callable[..., str], *arguments: Any, **keywords: Any) -> str:
        text = original(*arguments, **keywords)
        if "FLASHINFER_NVCC_LAUNCHER" in os.environ:
            return text
        # Its generated sources and its builds are both in this folder.
        workspace = module.jit_env.FLASHINFER_WORKSPACE_DIR
        return _with_variable(text, "nvcc_launcher", _launcher(workspace))

    wrap(undo, module, "generate_ninja_build_for_op", generate)


def _launcher(base: str, *nvcc: str) -> list[str]:
    """The start of a command. It needs neither our scripts on the PATH, nor an install."""
    home = os.path.dirname(os.path.dirname(settings.__file__))
    code = f"import sys; sys.path.append({home!r}); from identity.__main__ import main; main()"
    base = settings.text("IDENTITY_BASE_DIR") or os.path.abspath(base)
    # The launcher is no worker of a job under `identity run`.
    start = ["env", "-u", "_IDENTITY_RUN_PREFIX", f"IDENTITY_BASE_DIR={base}"]
    return [*start, sys.executable, "-P", "-c", code, "wrap", *nvcc]


def _with_variable(ninja: str, name: str, words: list[str]) -> str:
    line = f"{name} = {shlex.join(words)}".replace("$", "$$")
    return re.sub(rf"^{name} =.*", lambda _: line, ninja, count=1, flags=re.MULTILINE)
