"""One traced run of a script, which we watch, and stop when it has given what we need."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from identity.audit import document, jobs
from identity.audit.collect.process import parent_of
from identity.audit.model import Report
from identity.errors import InputError
from identity.trace import folder
from identity.trace.file import Trace
from identity.trace.plan import Plan

_TICK = 0.1  # in seconds
_LINES_SHOWN = 20


class Attempt:
    """Use it in a `with`, which leaves none of its processes running."""

    def __init__(self, command: Sequence[str], report: Path, plan: Plan) -> None:
        self._path, self._log, self._plan = report, report.with_suffix(".log"), plan
        run = [sys.executable, "-m", "identity", "run", "-o", str(report)]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*run, "--plan", json.dumps(plan), *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.has_ended = False  # by itself

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, *_: object) -> None:
        # SIGTERM would have many trainers save a checkpoint, from which the next run would resume.
        for pid in [] if self.has_ended else _family(self._process.pid):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def traces(self) -> dict[int | str, Trace]:
        return folder.traces(self._plan.link, self._path) or {}

    def watch(self) -> Iterator[None]:
        """Yields while it runs, and once more when it has ended. Raises InputError if it fails."""
        rest = _TICK
        while not self.has_ended:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(rest)
            self.has_ended = self._process.returncode is not None
            began = time.monotonic()
            yield
            rest = max(_TICK, 3 * (time.monotonic() - began))  # Looking must not slow it much.
        output = self._log.read_text(errors="replace").splitlines()
        if status := self._process.returncode:
            how = f"exited with status {status}" if status > 0 else f"got signal {-status}"
            raise InputError("\n".join([f"the script {how}:", *output[-_LINES_SHOWN:]]))
        if failures := [line for line in output if line.startswith("identity: the trace ends")]:
            raise InputError(failures[0].removeprefix("identity: "))

    def report(self) -> Report | None:
        """Of a run that we have stopped, it lacks the last second."""
        if self._process.returncode is None and (report := jobs.of_process(self._process.pid)):
            return report
        return document.read(self._path) if self._path.exists() else None


def _family(first: int) -> list[int]:
    """torchrun starts each worker in a session of its own."""
    children = defaultdict[int | None, list[int]](list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        children[parent_of(pid)].append(pid)
    found = [first]
    for pid in found:
        found += children[pid]
    return found
