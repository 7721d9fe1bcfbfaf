"""Whether a matmul is padded, and a finding for whatever else Inductor decides by timing."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

from identity.choices import Choice, Tuner, Value
from identity.integrations.inductor import compiles
from identity.integrations.inductor.templates import arch_of
from identity.integrations.loads import variant_of
from identity.patching import wrap

# These only pass a request for a timing on.
_GO_BETWEENS = ("identity.", "torch._inductor.runtime.benchmarking", "torch._inductor.utils")


class _Thread(threading.local):
    asking: "partial[bool] | None" = None  # the call of `_should_pad` that is in progress


_thread = _Thread()


def attach_padding(module: Any, undo: ExitStack) -> None:
    wrap(undo, module, "_should_pad", _should_pad, "match", "mat1", "mat2", "op")
    wrap(undo, module, "get_cached_should_pad", _cached_padding, "key")


def attach_benchmarks(module: Any, undo: ExitStack) -> None:
    """Inductor calls this before each timing that it does not know to leave the results alone."""
    wrap(undo, module, "may_ban_benchmarking", _note_timing)


def _should_pad(original: Callable[..., bool], *arguments: Any, **keywords: Any) -> bool:
    _thread.asking = ask = partial(original, *arguments, **keywords)
    try:
        return ask()
    finally:
        _thread.asking = None


def _cached_padding(original: Callable[[str], bool | None], key: str) -> bool | None:
    """Inductor asks its cache only once its rules have left the answer to timing."""
    if not _thread.asking:
        return original(key)
    ask, _thread.asking = _thread.asking, None
    answers = []

    def use(value: Value) -> Value:
        answers.append(value.get("padded") == "yes")
        return value

    def tune() -> Value:
        return use({"padded": "yes" if ask() else "no"})

    _, left, right, operation, *_ = ask.args
    case = ", ".join(" x ".join(map(str, operand.shape)) for operand in (left, right))
    name, arch = f"{operation.__name__} padding", arch_of(left.device)
    compiles.choose(Choice(Tuner.PADDING, name, case, variant_of(key)[:32], arch, {}), tune, use)
    return answers[-1]


def _note_timing(original: Callable[[], None]) -> None:
    original()
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(_GO_BETWEENS):
        frame = frame.f_back
    module = str(frame and frame.f_globals.get("__name__"))
    if frame and module.startswith("torch._inductor.") and not compiles.is_trial():
        compiles.unreadable(f"the result of {module}.{frame.f_code.co_qualname.split('.<')[0]}")
