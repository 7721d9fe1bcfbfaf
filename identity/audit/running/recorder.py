"""Saves snapshots of this process while it runs, and a last one however it ends.

Nothing here may fail the program, or change what it can see of itself. Tests often replace the
built-in `open`, so nothing that runs on our thread calls it.
"""

import _thread
import atexit
import contextlib
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, NoReturn

from identity import forks
from identity.audit.collect import environment, inside, packages, process
from identity.audit.collect.snapshots import Folder, Snapshot
from identity.audit.model import Graph
from identity.audit.running import children, delivery
from identity.audit.running.orders import Orders
from identity.audit.running.termination import Termination
from identity.files import open_aside
from identity.graph import captured
from identity.integrations import installation
from identity.patching import wrap
from identity.policies import declared, frameworks, history
from identity.records import replace
from identity.runtime import imported, registry

if TYPE_CHECKING:
    from identity.trace.recording.writer import Writer

_TICK = 0.2  # how often the thread looks for a request or a signal, in seconds
_PERIOD = 1  # how often it looks for a change in the process
_LAST_WORDS = 8  # how long SIGTERM may wait for the report

_undo = ExitStack()


class _Recorder:
    def __init__(self, orders: Orders) -> None:
        self._orders, self._role = orders, _role()
        self._termination = Termination(lambda: self.finish(_LAST_WORDS))
        self._signal_file: int | None = None
        self._is_stopped = False
        self._trace: Writer | None = None

    def start(self) -> None:
        self._termination.follow(_undo)
        children.follow(_undo, self._orders)
        wrap(_undo, os, "_exit", self._exit)
        for name in ("execv", "execve"):  # The other forms call these two.
            wrap(_undo, os, name, self._exec)
        captured.observers.append(self._keep)
        atexit.register(self._at_exit)  # The first to be registered runs last.
        os.register_at_fork(
            before=self._termination.before_fork,
            after_in_parent=self._termination.after_fork,
            after_in_child=self._in_child,
        )
        # Our thread is safe to fork, and the program may have no other.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        _undo.callback(self._stop)
        if self._orders.trace:
            from identity.trace import recording

            self._trace = recording.start(self._orders.trace, self._role, _undo)
        if self._orders.pin:
            from identity.audit import document, pinning

            name, path = self._orders.pin
            installation.pin(name, lambda: pinning.choices(document.read(path), name, self._role))
        self._begin()
        # If the script were killed before a first snapshot, an earlier run's report would stay.
        with contextlib.suppress(Exception), self._lock:
            if self._folder:
                self._save_if_changed(self._folder)

    def _begin(self) -> None:
        self._pid, self._lock = os.getpid(), _thread.RLock()
        self._key = f"{self._pid}-{time.time_ns()}"
        # We keep each different graph, since one in main() is gone by the end.
        self._graphs: dict[tuple[Any, str], Graph] = {}
        self._saved: tuple[object, int] = None, 0
        self._is_finished = False
        self._folder = Folder(self._orders.folder) if self._orders.folder else None
        self._signal_file = None
        if self._folder:
            with contextlib.suppress(OSError):  # The folder is on another machine, or is gone.
                self._signal_file = open_aside(self._folder.signal_file(self._key))
        self._termination.arm(self._signal_file)
        if not self._folder or self._signal_file is None:
            self._folder = None
            return
        # A thread that threading does not know is not joined, and no signal is delivered to it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(self._watch, (self._folder,))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _in_child(self) -> None:
        try:
            self._termination.in_child()
            if self._trace:  # Most forks only load data, in an order that means nothing.
                self._trace.abandon()
            if not self._is_stopped:
                self._role = "a fork of " + self._role.removeprefix("a fork of ")
                captured.stale.clear()
                if self._signal_file is not None and self._has_signal_file():
                    os.close(self._signal_file)
                self._begin()
        finally:
            self._termination.after_fork()

    def _has_signal_file(self) -> bool:
        """The program may have closed it, and opened a file of its own under that number."""
        if self._folder and self._signal_file is not None:
            with contextlib.suppress(OSError):
                path = self._folder.signal_file(self._key)
                return os.path.samestat(os.fstat(self._signal_file), path.stat())
        return False

    def _stop(self) -> None:
        self._is_stopped = self._is_finished = True

    def _keep(self, guard: Any) -> None:
        self._graphs.setdefault((guard.launches, guard.place), Graph(guard.launches, guard.place))

    def _watch(self, folder: Folder) -> None:
        answered, due = 0, 0.0
        while not self._is_finished:
            with contextlib.suppress(Exception):
                if folder.signal_file(self._key).stat().st_size:
                    self._termination.die()
                if not self._has_signal_file():
                    self._termination.forget_file()
                if self._trace:
                    self._trace.flush()
                if (wanted := folder.wanted_at()) != answered or monotonic() > due:
                    due = monotonic() + _PERIOD
                    with forks.delayed(), self._lock:
                        self._save_if_changed(folder)
                    folder.confirm(self._key, answered := wanted)
            sleep(_TICK)

    def _save_if_changed(self, folder: Folder) -> None:
        if not self._is_finished and (state := self._state()) != self._saved[0]:
            snapshot = self._snapshot(is_final=False)
            folder.save(snapshot, self._saved[1])
            self._saved = state, len(snapshot.live.graphs)

    def _state(self) -> object:
        """Quick to read, and different whenever a snapshot would be."""
        maps = Path("/proc/self/maps").read_bytes().splitlines()
        code = [line for line in maps if b"xp " in line and b"/" in line]
        counts = len(sys.modules), len(self._graphs), sum(dict(captured.stale).values())
        revisions = imported.revision(), registry.revision(), history.revision()
        return code, counts, revisions, declared.known(), frameworks.settings(), dict(os.environ)

    def _snapshot(self, *, is_final: bool) -> Snapshot:
        patterns, saved = tuple(self._orders.patterns), self._saved[1]
        graphs = list(self._graphs.values())
        live = inside.live(declared.known(), graphs[saved:], patterns)
        directory = "/"
        with contextlib.suppress(OSError):
            directory = os.getcwd()
        return Snapshot(
            key=self._key,
            ticks=process.start_ticks("/proc/self"),
            role=self._role,
            is_main=self._pid == self._orders.pid,
            process=process.this(patterns),
            live=replace(live, graphs=(*graphs[:saved], *live.graphs)),
            compilers=inside.compilers(),
            versions=packages.imported(),
            directory=directory,
            settings=environment.pick(dict(os.environ), delivery.SETTINGS.__contains__),
            is_final=is_final,
            trace=self._orders.trace and self._orders.trace.link,
        )

    def finish(self, timeout: float | None = None) -> None:
        if self._pid != os.getpid() or self._is_finished:  # C code has forked, or it is done.
            return
        if self._trace:
            self._trace.end(timeout and timeout / 4, is_natural=timeout is None)
        # The thread may be waiting for an import that the signal has interrupted.
        has_lock = self._lock.acquire(timeout=-1 if timeout is None else timeout / 4)
        try:
            if not self._is_finished:
                with delivery.excusing(self._orders):
                    self._save_last(timeout)
        finally:
            self._is_finished = True
            if has_lock:
                self._lock.release()

    def _save_last(self, timeout: float | None) -> None:
        snapshot, is_saved = self._snapshot(is_final=True), False
        if self._folder:
            with contextlib.suppress(OSError):
                self._folder.save(snapshot, self._saved[1])
                is_saved = True
        if snapshot.is_main:
            delivery.deliver(self._orders, snapshot, self._folder, is_saved, timeout)

    def _at_exit(self) -> None:
        try:
            self.finish()
        finally:
            # No handler would run from here on.
            self._termination.arm(None)

    def _exit(self, original: Callable[[int], NoReturn], status: int) -> NoReturn:
        """This is how the workers of multiprocessing end."""
        try:
            self.finish()
        finally:
            original(status)

    def _exec(
        self, original: Callable[..., NoReturn], *arguments: Any, **keywords: Any
    ) -> NoReturn:
        with self._lock:
            if self._folder and self._pid == os.getpid() and not self._is_finished:
                with contextlib.suppress(Exception):
                    snapshot = self._snapshot(is_final=True)
                    self._folder.save(snapshot, self._saved[1])
                    self._saved = None, len(snapshot.live.graphs)  # The exec may fail.
            original(*arguments, **keywords)


def start(orders: Orders) -> None:
    _Recorder(orders).start()


def stop() -> None:
    """For a process that is about to become a job of its own."""
    _undo.close()


def _role() -> str:
    """How this Python was started, without its arguments, which may hold secrets."""
    first = "".join(sys.argv[:1])
    if first == "-m":
        name = f"python -m {sys.orig_argv[-len(sys.argv)].removeprefix('-m')}"
    else:
        name = f"python {first}".strip() if first in ("-c", "-", "") else os.path.basename(first)
    rank = os.environ.get("RANK", "")
    return f"{name}, rank {rank}" if rank.isdecimal() else name
