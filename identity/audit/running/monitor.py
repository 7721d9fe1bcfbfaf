"""The process beside a job that keeps its report current, and outlives the job's own processes."""

import _thread
import contextlib
import os
import select
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from identity.audit.collect.process import start_ticks
from identity.audit.collect.snapshots import Folder, Snapshot
from identity.audit.running import delivery
from identity.audit.running.orders import Orders
from identity.audit.running.outsiders import Outsiders
from identity.errors import InputError
from identity.files import Stamp, stamp
from identity.toolchain import scratch

if TYPE_CHECKING:
    from identity.audit.jobs import Job

_TICK = 0.25  # in seconds
_REST = 4  # After it has made a report, the monitor rests for this many times as long.
# A process that holds Python's lock in C can run no handler. It is killed this long after SIGTERM.
# The job's first process may have to wait for the report, but a worker only saves a snapshot.
_GRACE, _WORKERS_GRACE = 12, 4


def start(orders: Orders) -> str | None:
    """Returns the job's folder; None if there can be no monitor, as without a temporary folder."""
    ticks = start_ticks("/proc/self")
    reader, writer = os.pipe()
    with open(reader, "rb") as answer:
        try:
            # It is a grandchild, since a child of the job would be found by its `os.wait()`.
            if not (child := os.fork()):
                try:
                    os.setsid()
                    if not os.fork():
                        _run(orders, ticks, writer)
                finally:
                    os._exit(0)
            with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
                os.waitpid(child, 0)
        except OSError:
            return None
        finally:
            os.close(writer)
        return os.fsdecode(answer.read()) or None


def _run(orders: Orders, ticks: int | None, answer: int) -> None:
    # A scheduler signals every process of a job, and the report is needed just then.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # Whoever reads the job's output waits until every copy of its pipes is closed.
    os.dup2(answer, 1)
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(0, 2)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    with scratch.folder() as path, socket.socket(socket.AF_UNIX) as listener:
        folder = Folder(str(path))
        (path / "wanted").touch()
        with delivery.address(folder) as address:
            listener.bind(address)
        listener.listen()
        os.write(1, os.fsencode(path))
        os.dup2(0, 1)
        scratch.clear_abandoned()
        _Monitor(orders, ticks, folder).serve(listener)


class _Monitor:
    def __init__(self, orders: Orders, ticks: int | None, folder: Folder) -> None:
        self._orders, self._ticks, self._folder = orders, ticks, folder
        self._job: Job | None = None
        self._published: Sequence[Snapshot] = ()
        self._written: Stamp | None = None
        self._rested = 0.0

    def serve(self, listener: socket.socket) -> None:
        # These have threads of their own, since a first report can take long.
        _thread.start_new_thread(self._kill_those_that_cannot_die, ())
        _thread.start_new_thread(self._look_for_outsiders, ())
        while True:
            if select.select([listener], [], [], _TICK)[0]:
                with contextlib.suppress(Exception), listener.accept()[0] as caller:
                    self._folder.refresh()
                    self._publish(self._folder.read(), again=True)
                    caller.sendall(delivery.WRITTEN)
            os.utime(self._folder.path)  # A folder that is left alone for a day gets cleared.
            is_over = not self._is_running()
            snapshots = self._folder.read()
            if is_over or time.monotonic() > self._rested:
                with contextlib.suppress(Exception):  # The job's last request will say why.
                    self._publish(snapshots)
            if is_over:
                return
            self._remove_repeats(snapshots)

    def _is_running(self) -> bool:
        return self._has_main() or any(map(self._folder.is_alive, self._folder.read()))

    def _has_main(self) -> bool:
        return start_ticks(f"/proc/{self._orders.pid}") == self._ticks

    def _publish(self, snapshots: Sequence[Snapshot], *, again: bool = False) -> None:
        from identity.audit import document, jobs

        began, path = time.monotonic(), self._orders.report
        main = next((snapshot for snapshot in reversed(snapshots) if snapshot.is_main), None)
        others = [s for s in snapshots if s is not main and jobs.does_work(s)]
        if not main or (not again and [main, *others] == self._published):
            return
        self._published = [main, *others]
        if not document.is_replaceable(path):
            raise InputError("only the job itself can write there")
        with _as_in(main):
            self._job = self._job or jobs.Job()
            unfinished = jobs.unfinished([s for s in self._published if not s.is_final])
            report = self._job.report(main, others, unfinished)
        # Once the script has ended, its report may have been moved, or replaced by a later run's.
        if self._written and not self._has_main() and _stamp(path) != self._written:
            return
        document.write(report, path)
        self._written = _stamp(path)
        self._rested = time.monotonic() + min(_REST * (time.monotonic() - began), 5)

    def _remove_repeats(self, snapshots: Sequence[Snapshot]) -> None:
        """A data loader starts the same workers again in every epoch."""
        seen: list[object] = []
        for snapshot in snapshots:
            if not (snapshot.is_main or snapshot.live.stale or self._folder.is_alive(snapshot)):
                files = [file[:3] for file in snapshot.process.mapped]
                what = snapshot.role, snapshot.live, snapshot.process.environment, sorted(files)
                if what in seen:
                    self._folder.remove([snapshot])
                else:
                    seen.append(what)

    def _look_for_outsiders(self) -> None:
        outsiders = Outsiders(self._orders, self._folder)
        while True:
            time.sleep(2 * _TICK)
            outsiders.look()

    def _kill_those_that_cannot_die(self) -> None:
        signalled: dict[str, float] = {}
        while True:
            time.sleep(1)
            for path in self._folder.path.glob("*.signal"):
                with contextlib.suppress(OSError):
                    if path.stat().st_size:
                        since = signalled.setdefault(path.stem, time.monotonic())
                        pid = int(path.stem.partition("-")[0])
                        is_it = (found := Folder.of(pid)) and found[1] == path.stem
                        grace = _GRACE if pid == self._orders.pid else _WORKERS_GRACE
                        if is_it and time.monotonic() > since + grace:
                            os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def _as_in(main: Snapshot) -> Iterator[None]:
    """The store and the ledger are found as the script would find them."""
    for name in delivery.SETTINGS:
        os.environ.pop(name, None)
    os.environ.update(main.settings)
    with contextlib.suppress(OSError):
        os.chdir(main.directory)
    try:
        yield
    finally:
        os.chdir("/")


def _stamp(path: str) -> Stamp | None:
    return stamp(os.stat(path)) if os.path.exists(path) else None
