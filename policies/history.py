"""The values that settings had earlier in the run, so that one that was changed back still counts.

install() imports this module, so it imports nothing that is slow to import.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from types import FrameType

Pairs = Iterable[tuple[str, str]]  # each the name of a setting, and a value

_MOST = 8  # values for one setting
# All the work of torch.compile is done beneath a frame of one of these modules.
_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")

_sources: dict[Callable[[], Pairs], frozenset[tuple[str, str]]] = {}  # with their first values
_seen: dict[str, frozenset[str]] = {}
_reported: tuple[int, dict[str, tuple[str, ...]]] = 0, {}


def follow(undo: ExitStack, present: Callable[[], Pairs], first: Pairs = ()) -> None:
    """Add some settings. `present` may be called on any thread, and `first` never counts."""
    _sources[present] = frozenset(first)
    undo.callback(_sources.pop, present, None)
    undo.callback(_seen.clear)


def note(pairs: Pairs) -> None:
    """These settings have these values now."""
    for name, value in pairs:
        if len(known := _seen.get(name, frozenset())) <= _MOST:
            _seen[name] = known | {value}


def values() -> dict[str, tuple[str, ...]]:
    """The values that each setting has had, other than its first and its present one."""
    usual: set[tuple[str, str]] = set()
    for present, first in _sources.copy().items():
        usual |= first
        with suppress(Exception):
            usual.update(present())
    found = {
        name: tuple(sorted(value for value in seen if (name, value) not in usual))
        for name, seen in _seen.copy().items()
    }
    return {name: found[name] for name in sorted(found) if found[name]}


def revision() -> int:
    """Grows when `values` has changed."""
    global _reported
    number, before = _reported
    if (now := values()) != before:
        _reported = number + 1, now
    return _reported[0]


def is_compiling() -> bool:
    """Whether this thread is in torch.compile's compiler, whose changes depend on its caches."""
    frame: FrameType | None = sys._getframe() if "torch._dynamo" in sys.modules else None
    while frame and frame.f_globals.get("__name__") not in _COMPILERS:
        frame = frame.f_back
    return frame is not None
