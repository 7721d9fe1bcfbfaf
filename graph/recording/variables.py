"""A look at the program as a capture begins: where it is, and what it calls its tensors."""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from types import FrameType

from identity.graph.guard.values import Watcher

_NOT_THE_USERS = ("identity", "torch", "contextlib")
_FRAMES = 3
_OURS_AND_THE_FRAMES = 3  # references: a variable's, an argument's and the frame's
_FEW = 32  # a longer list is not searched, or each of many captures would walk all their inputs


def _user_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS:
            yield frame
        frame = frame.f_back


def place() -> str:
    """The file and line that the program is at."""
    frame = next(_user_frames(), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "unknown place"


def named(watchers: Sequence[Watcher]) -> Iterator[tuple[str, object]]:
    """Everything that may be an array, with its name. The better of two names comes first."""
    for watcher in watchers:
        yield from watcher.tensors()
    found = list(_variables())
    if "torch" in sys.modules:
        from identity.graph.guard import torch as torch_watching

        # Any variable may be half built, and a name is not worth failing a capture for.
        with contextlib.suppress(Exception):
            for watcher in torch_watching.claim(found):
                yield from watcher.tensors()
    yield from found


def _variables() -> Iterator[tuple[str, object]]:
    for frame in islice(_user_frames(), _FRAMES):
        own = frame.f_locals
        scope = {**frame.f_globals, **own}
        # Before Python 3.13, a function's frame keeps this copy, and so its tensors alive. It is
        # also what locals() returns, so it is left alone if the program holds it too.
        copied = type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if copied and sys.getrefcount(own) == _OURS_AND_THE_FRAMES:
            own.clear()
        if "self" in scope:
            attributes = getattr(scope["self"], "__dict__", {})
            scope |= {f"self.{name}": value for name, value in attributes.items()}
        for name, value in scope.items():
            yield name, value
            if type(value) in (list, tuple, dict) and len(value) <= _FEW:
                items = value.items() if type(value) is dict else enumerate(value)
                for key, item in list(items):
                    if type(key) in (int, str):
                        yield f"{name}[{key!r}]", item
