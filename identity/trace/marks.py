"""What a program may add to its own trace. Without a trace, these do nothing."""

from typing import Any, Protocol

from identity.errors import InputError


class Listener(Protocol):
    def step(self) -> None: ...
    def note(self, name: str, tensor: Any) -> None: ...


listener: Listener | None = None


def step() -> None:
    """End a step. From the first call on, nothing else ends one."""
    if listener:
        listener.step()


def note(name: str, tensor: Any) -> None:
    """Add a tensor, an array or a number, or a list or dict of those, to this step."""
    if not isinstance(name, str):
        raise InputError(f"a note's name must be text, not a {type(name).__name__}")
    if listener:
        listener.note(name, tensor)
