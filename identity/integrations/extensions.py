"""Frameworks that build with nvcc and ninja get the launcher, unless the user has chosen one."""

import contextlib
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from identity import settings
from identity.patching import wrap
from identity.torch_internals import extensions as torch_extensions

# Each framework reads its variable as it writes a ninja file, and two threads may do so at once.
_writing = threading.RLock()


def attach_torch(module: ModuleType, undo: ExitStack) -> None:
    def write(original: Callable[..., Any], path: str, *arguments: Any, **keywords: Any) -> Any:
        if not (nvcc := torch_extensions.nvcc(module)):
            return original(path, *arguments, **keywords)
        # `load_inline` writes its sources beside the ninja file.
        with _by_default("PYTORCH_NVCC", _launcher(os.path.dirname(path), nvcc)):
            return original(path, *arguments, **keywords)

    wrap(undo, module, torch_extensions.WRITE_NINJA_FILE, write, "path")


def attach_flashinfer(module: ModuleType, undo: ExitStack) -> None:
    def generate(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        # Its generated sources and its builds are both in this folder.
        workspace = module.jit_env.FLASHINFER_WORKSPACE_DIR
        with _by_default("FLASHINFER_NVCC_LAUNCHER", _launcher(workspace)):
            return original(*arguments, **keywords)

    wrap(undo, module, "generate_ninja_build_for_op", generate)


def _launcher(base: str, *nvcc: str) -> str:
    """The start of a ninja command. It needs neither our scripts on the PATH, nor an install."""
    home = os.path.dirname(os.path.dirname(settings.__file__))
    code = f"import sys; sys.path.append({home!r}); from identity.__main__ import main; main()"
    base = settings.text("IDENTITY_BASE_DIR") or os.path.abspath(base)
    # The launcher is no worker of a job under `identity run`.
    words = ["env", "-u", "_IDENTITY_RUN_PREFIX", f"IDENTITY_BASE_DIR={base}"]
    words += [sys.executable, "-P", "-c", code, "wrap", *nvcc]
    return shlex.join(words).replace("$", "$$")


@contextlib.contextmanager
def _by_default(name: str, value: str) -> Iterator[None]:
    with _writing, ExitStack() as undo:
        if name not in os.environ:
            os.environ[name] = value
            undo.callback(os.environ.pop, name, None)
        yield
