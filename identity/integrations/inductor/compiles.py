"""What this thread has chosen while it compiles a graph, and whether it is only trying one out."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from identity import torch_internals
from identity.cache import choices
from identity.choices import Choice, Value
from identity.findings import Finding
from identity.integrations.loads import drain


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_choosing = False
        self.made: list[Choice | Finding] = []  # since the last graph was finished


_thread = _Thread()


def is_trial() -> bool:
    """What Inductor tunes only to time a candidate is thrown away, and is no choice of the run."""
    return _thread.is_choosing


def choose(
    question: Choice, tune: Callable[[], Value], use: choices.Use, *, will_time: bool = True
) -> None:
    if is_trial():
        tune()
        return
    with _choosing():
        made = choices.choose(question, tune, use, drain=drain if will_time else lambda: None)
    # With its C++ wrapper, Inductor tunes kernels too while it compiles.
    if made.is_compiled_in or torch_internals.is_compiling_graph():
        _thread.made.append(made)


def unreadable(what: str) -> None:
    choices.report_unreadable(finding := choices.unreadable(what))
    if torch_internals.is_compiling_graph():
        _thread.made.append(finding)


def take_made() -> list[Choice | Finding]:
    made, _thread.made = _thread.made, []
    return made


@contextmanager
def _choosing() -> Iterator[None]:
    _thread.is_choosing = True
    try:
        yield
    finally:
        _thread.is_choosing = False
