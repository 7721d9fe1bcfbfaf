"""Workers that cannot record themselves: native programs, and Pythons of other environments."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from identity.audit.collect import process
from identity.audit.collect.snapshots import Folder, Snapshot
from identity.audit.model import Live
from identity.audit.running.orders import HELPER, Orders
from identity.errors import InputError


class Outsiders:
    """Saves the view from outside of each descendant of the job that has device code."""

    def __init__(self, orders: Orders, folder: Folder) -> None:
        self._orders, self._folder = orders, folder
        self._in_job: dict[int, bool] = {}
        self._saved: dict[tuple[int, int | None], Snapshot] = {}

    def look(self) -> None:
        for pid in self._descendants():
            with contextlib.suppress(InputError, OSError):  # It has just ended.
                if not self._speaks_for_itself(pid):
                    self._save(process.other(pid, tuple(self._orders.patterns)))

    def _descendants(self) -> Iterator[int]:
        """A process is not looked at when it is first seen, as it may be between fork and exec."""
        running = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
        self._in_job = {pid: self._in_job[pid] for pid in running if pid in self._in_job}
        yield from [pid for pid, is_in_job in self._in_job.items() if is_in_job]
        for pid in running:
            self._is_descendant(pid)

    def _is_descendant(self, pid: int) -> bool:
        if pid not in self._in_job:
            self._in_job[pid] = False
            if parent := process.parent_of(pid):
                self._in_job[pid] = parent == self._orders.pid or self._is_descendant(parent)
        return self._in_job[pid]

    def _speaks_for_itself(self, pid: int) -> bool:
        variables = Path(f"/proc/{pid}/environ").read_bytes()
        return bool(f"{HELPER}=".encode() in variables or Folder.of(pid))

    def _save(self, seen: process.Process) -> None:
        of_the_driver = ("libcuda.", "libnvidia-")
        if all(os.path.basename(path).startswith(of_the_driver) for path in seen.with_device_code):
            return
        ticks = process.start_ticks(seen.proc)
        before = self._saved.get((seen.pid, ticks))
        # A process that is ending has fewer libraries than it ran with.
        if before and not set(seen.with_device_code) - before.process.with_device_code:
            return
        snapshot = self._saved[seen.pid, ticks] = Snapshot(
            key=before.key if before else f"{seen.pid}-{time.time_ns()}",
            ticks=ticks,
            role=f"{os.path.basename(os.readlink(f'{seen.proc}/exe'))}, seen from outside",
            is_main=False,
            process=seen,
            live=Live((), (), ()),
            compilers=(),
            versions={},
            directory="/",
            settings={},
            is_final=True,
        )
        self._folder.save(snapshot, 0)
