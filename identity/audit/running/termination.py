"""Last words before SIGTERM ends the process, with nothing of it to be seen by the program.

Libraries such as Lightning call the handler that they found, so ours must show as the default.
Python runs a handler only when the main thread is back from C, which that of a hung job never is.
So faulthandler also writes to a file at once, for another thread or the monitor to see.
"""

import _thread
import ctypes
import faulthandler
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from signal import SIG_DFL, SIGTERM
from typing import Any

from identity.patching import wrap

_set_handler, _get_handler = signal.signal, signal.getsignal


class Termination:
    def __init__(self, last_words: Callable[[], None]) -> None:
        self._last_words = last_words
        self._file: int | None = None
        self._dying = _thread.allocate_lock()
        self._killer: int | None = None
        self._main = _thread.get_ident()
        self._parents_wakeup = -1
        self._masks: dict[int, Any] = {}

    def follow(self, undo: ExitStack) -> None:
        wrap(undo, signal, "signal", self._signal)
        wrap(undo, signal, "getsignal", lambda original, *a, **k: self._hidden(original(*a, **k)))
        undo.callback(self.arm, None)

    def arm(self, file: int | None) -> None:
        """`file` is the descriptor that faulthandler writes to. None gives the signal back."""
        # After a fork the number is the same, and a handler that C code has set must stay.
        if file == self._file and self._parents_wakeup < 0:
            return
        self._file = file
        if self._hidden(_get_handler(SIGTERM)) is SIG_DFL:
            self._set(SIG_DFL)

    def forget_file(self) -> None:
        """The program has closed the descriptor, and may use its number for a file of its own."""
        if self._file is not None and _get_handler(SIGTERM) == self.die:
            faulthandler.unregister(SIGTERM)
        self._file = None

    def before_fork(self) -> None:
        """A signal that reached a child before it is armed would be taken for its parent's."""
        self._masks[_thread.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])

    def after_fork(self) -> None:
        if (mask := self._masks.pop(_thread.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def in_child(self) -> None:
        self._dying, self._killer, self._main = _thread.allocate_lock(), None, _thread.get_ident()
        self._parents_wakeup = _wakeup()

    def die(self, *_: object) -> None:
        """It may be called on any thread. The program does not go on meanwhile."""
        if self._killer == _thread.get_ident():  # `timeout` sends the signal twice.
            return
        self._dying.acquire()
        self._killer = _thread.get_ident()
        try:
            self._last_words()
        finally:
            ctypes.CDLL(None).signal(SIGTERM, None)  # Python allows this only on the main thread.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])
            signal.raise_signal(SIGTERM)

    def _signal(self, original: Callable[..., Any], signalnum: int, handler: Any) -> Any:
        if signalnum != SIGTERM or _thread.get_ident() != self._main:
            return original(signalnum, handler)
        return self._hidden(self._set(handler))

    def _set(self, handler: Any) -> Any:
        if _get_handler(SIGTERM) == self.die:
            faulthandler.unregister(SIGTERM)
        if handler != SIG_DFL or self._file is None or not self._may_catch():
            return _set_handler(SIGTERM, handler)
        before = _set_handler(SIGTERM, self.die)
        faulthandler.register(SIGTERM, self._file, all_threads=False, chain=True)
        return before

    def _may_catch(self) -> bool:
        # A caught signal is written to the wakeup descriptor, where the parent's event loop would
        # take it for its own.
        if self._parents_wakeup >= 0 and self._parents_wakeup == _wakeup():
            return False
        # The first process of a container does not end of a signal that has no handler.
        return os.getpid() != 1

    def _hidden(self, handler: Any) -> Any:
        return SIG_DFL if handler == self.die else handler


def _wakeup() -> int:
    """Python can only exchange this descriptor, and not read it."""
    descriptor = signal.set_wakeup_fd(-1)
    with suppress(OSError, ValueError):  # It has been closed.
        signal.set_wakeup_fd(descriptor)
    return descriptor
