"""The values that environment variables had before the program changed them."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from identity import settings
from identity.patching import wrap

_MOST = 8  # for one variable

_earlier: dict[tuple[str, str | None], None] = {}  # None stands for a variable that was unset.


def follow(undo: ExitStack, is_ignored: Callable[[], bool]) -> None:
    """os.environ calls these two before it updates itself."""
    for name in ("putenv", "unsetenv"):
        wrap(undo, os, name, partial(_changing, is_ignored))
    undo.callback(_earlier.clear)


def earlier() -> list[tuple[str, str | None]]:
    """Each variable with each value that it had, but does not have now. Secrets are among them."""
    return [(name, value) for name, value in _earlier.copy() if os.environ.get(name) != value]


def _changing(
    is_ignored: Callable[[], bool], original: Callable[..., None], name: str | bytes, *value: object
) -> None:
    original(name, *value)
    text = os.fsdecode(name)
    if not text.isascii() or is_ignored():
        return
    old, known = settings.native(text)(), sum(other == text for other, _ in _earlier.copy())
    # That a variable was not set at the start is no change.
    if known < _MOST and (known or old is not None):
        _earlier[text, None if old is None else os.fsdecode(old)] = None
