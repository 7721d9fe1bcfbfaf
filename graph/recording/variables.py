"""Where the program is as a capture begins, and the names of its arrays."""

import contextlib
import ctypes
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice, pairwise
from types import CellType, FrameType
from typing import Any

from identity.graph.guard.values import Watcher
from identity.words import peek

_NOT_THE_USERS = ("identity", "torch", "contextlib")
_FRAMES = 3
# A longer list is not searched, because each of many captures would walk all their inputs.
_FEW = 32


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
        scope = {**frame.f_globals, **_locals(frame)}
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


def _locals(frame: FrameType) -> Mapping[str, object]:
    """The variables of a frame that is waiting for this call. The frame is left as it is.

    Before Python 3.13, `f_locals` copies a function's variables into a dict that the frame keeps.
    That would keep its tensors alive after a `del`, and the dict is the program's own `locals()`.
    So the variables are read where the interpreter keeps them.
    """
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_locals
    if (offset := _variables_offset()) is None:
        return {}
    found, first = {}, _frame_data(frame) + offset
    names = [*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars]
    for index, name in enumerate(names):
        with contextlib.suppress(ValueError):  # The variable is not bound.
            value: Any = ctypes.py_object.from_address(first + 8 * index).value
            found[name] = value.cell_contents if type(value) is CellType else value
    return found


def _frame_data(frame: FrameType) -> int:
    """In CPython 3.11 and 3.12, a frame object points to its caller and then to its data."""
    return peek(id(frame) + object.__basicsize__ + 8)


@cache
def _variables_offset() -> int | None:
    """Where a frame's data has its variables, found with this call's first two as a sample."""
    first, second = object(), object()
    words = (ctypes.c_uint64 * 12).from_address(_frame_data(sys._getframe()))
    pairs, sample = list(pairwise(words)), (id(first), id(second))
    return pairs.index(sample) * 8 if sample in pairs else None
