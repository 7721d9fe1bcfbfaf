"""Which of the programs that a process starts are workers of its job."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

from identity.audit.running.orders import HELPER, Orders
from identity.patching import wrap
from identity.torch_internals import COMPILER_PACKAGES

# What these start only builds or probes, and is started only when their caches are cold.
_TOOLS = tuple(f"{name}." for name in ("identity", "triton", *COMPILER_PACKAGES))


def follow(undo: ExitStack, orders: Orders) -> None:
    wrap(undo, subprocess.Popen, "__init__", partial(_starting, orders))


def _starting(orders: Orders, original: Callable[..., None], *given: Any, **keywords: Any) -> None:
    # Popen has its own errors for bad arguments.
    with contextlib.suppress(Exception):
        variables = _variables(keywords.get("env"))
        wanted = variables
        if _is_for_a_tool():
            wanted = {**variables, HELPER: "1"}
        elif _is_this_python(*given[1:2], **keywords):
            # The program may give a worker an environment or a PYTHONPATH of its own.
            wanted = orders.added_to(variables)
        if wanted != variables and len(given) <= 2:
            keywords["env"] = wanted
    original(*given, **keywords)


def _variables(given: Mapping[Any, Any] | None) -> dict[str, str]:
    variables = os.environ if given is None else given
    return {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}


def _is_this_python(args: Any, executable: Any = None, **_: object) -> bool:
    return os.fsdecode(executable or args[0]) == sys.executable


def _is_for_a_tool() -> bool:
    """It goes by the nearest caller, since compiled code may call the program's own."""
    frame: FrameType | None = sys._getframe(3)  # This is the caller of Popen.
    while frame and frame.f_globals.get("__name__") == "subprocess":
        frame = frame.f_back
    return bool(frame and f"{frame.f_globals.get('__name__')}.".startswith(_TOOLS))
