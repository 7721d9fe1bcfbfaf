"""Appends to the trace, in order, whatever the GPU has finished with. It never waits for it."""

import _thread
import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from identity.files import open_aside
from identity.settings import RANK_VARIABLES
from identity.text import one_line
from identity.trace import file
from identity.trace.fingerprints.values import Value
from identity.trace.model import UNKNOWN, End, Row
from identity.trace.plan import Plan

_PATIENCE = 60  # At the end, we wait this many seconds for the GPU.


class Writer:
    def __init__(self, plan: Plan, role: str) -> None:
        self._plan, self._role = plan, role
        self.rank: Callable[[], int | None] = lambda: None
        self.before_end: Callable[[], None] = lambda: None
        self._begin()

    def _begin(self) -> None:
        self._encoder = file.Encoder()
        self._queue: deque[tuple[Sequence[Value], Callable[[list[int]], bytes]]] = deque()
        self._lock = _thread.allocate_lock()
        self._descriptor: int | None = None
        self._gaps: set[str] = set()
        self._pid = os.getpid()
        self.is_open = True
        # Until a step ends or has tensors, this may be a helper, which needs no file.
        self._is_wanted = False

    def resume_in_child(self) -> bool:
        if is_fork := self._pid != os.getpid():
            self._role = f"a fork of {self._role}"
            self._begin()
        return is_fork

    def tensors(self, rows: tuple[Row, ...], values: Sequence[Value]) -> None:
        self._is_wanted = True
        self._queue.append((values, partial(self._encoder.tensors, rows)))

    def operations(self, batch: file.Batch, values: Sequence[Value]) -> None:
        self._queue.append((values, batch.encoded))

    def gap(self, text: str) -> None:
        if text not in self._gaps and len(self._gaps) < 1000:
            self._gaps.add(text)
            self._add("gap", text)

    def fold(self) -> None:
        self._add("fold")

    def step(self, end: End, has_operations: bool, *states: Mapping[str, object]) -> None:
        self._is_wanted |= end != End.EXIT
        self._queue.append(((), lambda _: self._encoder.step(end, has_operations, *states)))
        self.flush()

    def _add(self, *fields: object) -> None:
        self._queue.append(((), lambda _: file.frame(*fields)))

    def flush(self, patience: float = 0) -> None:
        """Any thread may call this, and so may a signal's handler."""
        deadline = time.monotonic() + patience
        while self.is_open and self._is_wanted and self._queue:
            if self._lock.acquire(timeout=0.2):  # A handler may have interrupted its holder.
                try:
                    self._write_what_has_arrived()
                except OSError as error:
                    self._fail(f"{self._plan.folder}: {error.strerror}")
                finally:
                    self._lock.release()
            if time.monotonic() >= deadline:
                return
            time.sleep(0.001)

    def _write_what_has_arrived(self) -> None:
        data = bytearray()
        while self._queue and (values := _arrived(self._queue[0][0])) is not None:
            data += self._queue.popleft()[1](values)
        if data and self._descriptor is None:
            self._descriptor = self._create()
            data[:0] = self._encoder.begin(self._rank(), self._role)
        while data and self._descriptor is not None:
            del data[: os.write(self._descriptor, data)]

    def _create(self) -> int:
        Path(self._plan.folder).mkdir(exist_ok=True)
        name = f"{self._plan.run}.{time.time_ns()}.{self._pid}{file.SUFFIX}"
        return open_aside(Path(self._plan.folder, name))

    def _rank(self) -> int | None:
        texts = (os.environ.get(name, "") for name in RANK_VARIABLES)
        given = (int(text) for text in texts if text.isdecimal())
        return next(given, None) if (rank := self.rank()) is None else rank

    def end(self, patience: float | None, *, is_natural: bool) -> None:
        """`is_natural` is False if the process is being killed, wherever it may be in a step."""
        if self.is_open and is_natural:
            with self.excusing():
                self.before_end()
                self._add("end")
        self.flush(_PATIENCE if patience is None else patience)
        self.abandon()

    def abandon(self) -> None:
        self.is_open = False

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        """A fault ends the trace, which then says why."""
        try:
            yield
        except Exception as error:
            self.excuse(error)

    def excuse(self, error: Exception) -> None:
        self._record_fault(f"{type(error).__name__}: {error}", is_spoilt=False)

    def spoil(self, reason: str) -> None:
        """Not even the steps so far can be compared."""
        self._is_wanted = True
        self._record_fault(reason, is_spoilt=True)

    def _record_fault(self, reason: str, *, is_spoilt: bool) -> None:
        self._add("fault", reason, is_spoilt)
        self.flush(patience=1)
        self._fail(reason)

    def _fail(self, reason: str) -> None:
        if self.is_open:
            self.is_open = False
            self._queue.clear()
            # This is no warning, since the program may have turned those into errors.
            with contextlib.suppress(OSError):
                os.write(2, f"identity: the trace ends here: {one_line(reason)}\n".encode())


def _arrived(values: Sequence[Value]) -> list[int] | None:
    found = []
    for value in reversed(values):  # The last is the likeliest to be late.
        if value is None:
            found.append(UNKNOWN)
        elif (known := value if isinstance(value, int) else value.poll()) is None:
            return None
        else:
            found.append(known)
    return found[::-1]
