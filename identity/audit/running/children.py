"""Which of the programs that a process starts are workers of its job."""

import contextlib
import os
import posix
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

from identity.audit.running.orders import HELPER, Orders, with_startup
from identity.patching import wrap
from identity.torch_internals import COMPILER_PACKAGES

# What these start only builds or probes, and is started only when their caches are cold.
_TOOLS = tuple(f"{name}." for name in ("identity", "triton", *COMPILER_PACKAGES))


def follow(undo: ExitStack, orders: Orders) -> None:
    wrap(undo, subprocess.Popen, "__init__", partial(_starting, orders))
    wrap(undo, os, "putenv", _putenv)
    wrap(undo, os, "unsetenv", _unsetenv)


def _putenv(original: Callable[..., None], name: str | bytes, value: str | bytes) -> None:
    """Children inherit what C sees. It stays out of `os.environ`, which the program sees."""
    is_path = os.fsdecode(name) == "PYTHONPATH"
    original(name, with_startup(os.fsdecode(value)) if is_path else value)


def _unsetenv(original: Callable[..., None], name: str | bytes) -> None:
    original(name)
    if os.fsdecode(name) == "PYTHONPATH":
        posix.putenv(name, with_startup(""))


def _starting(orders: Orders, original: Callable[..., None], *given: Any, **keywords: Any) -> None:
    # Popen has its own errors for bad arguments.
    with contextlib.suppress(Exception):
        variables = _variables(keywords.get("env"))
        wanted = variables
        if _is_for_a_tool():
            wanted = {**variables, HELPER: "1"}
        elif _is_this_python(variables, *given[1:2], **keywords):
            # The program may give a worker an environment or a PYTHONPATH of its own.
            wanted = orders.added_to(variables)
        if wanted != variables and len(given) <= 2:
            keywords["env"] = wanted
    original(*given, **keywords)


def _variables(given: Mapping[Any, Any] | None) -> dict[str, str]:
    variables = os.environ if given is None else given
    return {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}


def _is_this_python(
    variables: Mapping[str, str], args: Any, executable: Any = None, **_: object
) -> bool:
    """Under any of its names, or as a script of its environment, such as torchrun."""
    search = variables.get("PATH", os.defpath)
    program = shutil.which(os.fsdecode(executable or args[0]), path=search) or ""
    folder, name = os.path.split(os.path.abspath(program))
    is_private = sys.prefix != sys.base_prefix  # Otherwise the folder may be /usr/bin.
    return folder == os.path.dirname(sys.executable) and (is_private or name.startswith("python"))


def _is_for_a_tool() -> bool:
    """It goes by the nearest caller, since compiled code may call the program's own."""
    frame: FrameType | None = sys._getframe(3)  # This is the caller of Popen.
    while frame and frame.f_globals.get("__name__") == "subprocess":
        frame = frame.f_back
    return bool(frame and f"{frame.f_globals.get('__name__')}.".startswith(_TOOLS))
