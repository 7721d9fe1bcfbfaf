"""Changing a framework so that it can be put back."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import ModuleType
from typing import Any

from identity.errors import IdentityError


class Unrecognised(IdentityError):
    """A framework is not built as its integration expects."""


def replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    original = getattr(owner, name)
    setattr(owner, name, value)

    @undo.callback
    def restore() -> None:
        # If another tool has wrapped our value since, restoring would remove its wrapper too.
        if getattr(owner, name) is value:
            setattr(owner, name, original)


def wrap(
    undo: ExitStack, owner: object, name: str, around: Callable[..., Any], *parameters: str
) -> None:
    """Have `around(original, ...)` called in place of a function that begins with `parameters`.

    Once undone, the wrapper only passes calls on, for whoever still holds it.
    """
    original = getattr(owner, name)
    if parameters:
        import inspect  # This is slow to import, and `install` does not need it.

        signature = inspect.signature(original)
        if tuple(signature.parameters)[: len(parameters)] != parameters:
            raise Unrecognised(f"{name} takes {signature}")
    active = [True]

    @wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if active:
            return around(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    if isinstance(owner, ModuleType):  # pickle looks a function up by these two.
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    replace(undo, owner, name, wrapper)
    undo.callback(active.clear)
