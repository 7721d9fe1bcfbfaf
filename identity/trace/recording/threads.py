"""Whose calls are a step's. Those of any other thread fall between steps at random."""

import threading

from identity.trace.recording.writer import Writer


class Threads:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._owner: int | None = None
        self._is_settled = False
        self.inside: set[int] = set()  # those that are in an outermost call

    def claim(self) -> None:
        """This thread trains, or marks the steps."""
        self._owner, self._is_settled = threading.get_ident(), True

    def is_owner(self) -> bool:
        return self._owner in (None, threading.get_ident())

    def is_in_call(self) -> bool:
        return threading.get_ident() in self.inside

    def admits(self, has_parameters: bool) -> bool:
        """Whether this thread's call is recorded. Workers that take turns all are."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and has_parameters and not self._is_settled:
            self._owner = threading.get_ident()
        if self._owner is None and not is_main and not has_parameters:
            return False  # It is a loader's transform.
        if not self.is_owner():
            if has_parameters:
                self._writer.gap("Calls of a model on another thread are not compared.")
            return False
        if self._owner is None and self.inside and has_parameters:
            self._writer.spoil("threads called models at once, so its steps have no fixed order")
            return False
        return True
