"""Keeps a fork out of the short stretches of work that a child could not recover from.

A child has only the thread that forked. If another thread was importing a module, the child waits
for that import for ever. If it was starting a program, the child keeps that program's pipes open.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from functools import cache

# A thread could be waiting for the one that forks, so the fork goes ahead after this many seconds.
_PATIENCE = 10

_threads: list[int] = []
_changed = threading.Condition()


@contextlib.contextmanager
def delayed() -> Iterator[None]:
    """A fork by another thread waits for this block. Blocks do not wait for each other."""
    _register(after_logging="logging" in sys.modules)
    with _changed:
        _threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _threads.remove(threading.get_ident())
            _changed.notify_all()


def _wait() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_threads) <= {threading.get_ident()}, _PATIENCE)


def _go_on_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _threads[:] = [thread for thread in _threads if thread == threading.get_ident()]


@cache
def _register(*, after_logging: bool) -> None:
    """The hook that was registered last runs first.

    Ours must run before that of logging, which takes a lock that an import may need to finish.
    """
    os.register_at_fork(
        before=_wait, after_in_parent=lambda: _changed.release(), after_in_child=_go_on_in_child
    )
