"""The values that settings had earlier in the run, so that one that was changed back still counts.

install() imports this module, so it imports nothing that is slow to import.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

from identity.torch_internals import is_compiling

__all__ = ["add", "is_compiling", "note", "remove", "revision", "start", "values"]

Pairs = Iterable[tuple[str, str]]  # each the name of a setting, and a value

_MOST = 10  # values for one setting, so that a program that sweeps one does not fill the report

_sources: dict[Callable[[], Pairs], frozenset[tuple[str, str]]] = {}  # with their first values
_seen: dict[str, set[str]] = {}
_started: list[bool] = []
_reported: tuple[int, dict[str, tuple[str, ...]]] = 0, {}


def start(undo: ExitStack) -> None:
    """Keep what is noted from now on."""
    _started.append(True)
    undo.callback(_seen.clear)
    undo.callback(_started.clear)


def add(present: Callable[[], Pairs]) -> None:
    """`present` reads some settings, on any thread. What it gives now counts only on a return."""
    _sources[present] = frozenset(present())


def remove(present: Callable[[], Pairs]) -> None:
    _sources.pop(present, None)


def note(pairs: Pairs) -> None:
    """These settings have these values, or have had them until now."""
    for name, value in pairs if _started else ():
        seen = _seen.get(name, ())
        if value in seen or len(seen) >= _MOST or is_compiling():
            continue
        if seen or not any((name, value) in first for first in _sources.copy().values()):
            _seen.setdefault(name, set()).add(value)


def values() -> dict[str, tuple[str, ...]]:
    """The values that each setting has had, from its first change until its last."""
    # This is copied first, or a value that is set meanwhile would pass for an earlier one.
    earlier = {(name, value) for name, seen in _seen.copy().items() for value in seen.copy()}
    for present in _sources.copy():
        if earlier:
            with suppress(Exception):
                earlier -= set(present())
    found: dict[str, tuple[str, ...]] = {}
    for name, value in sorted(earlier):
        found[name] = (*found.get(name, ()), value)
    return found


def revision() -> int:
    """Grows when `values` has changed, and not each time that a program repeats a change."""
    global _reported
    number, before = _reported
    if (now := values()) != before:
        _reported = number + 1, now
    return _reported[0]
