"""The report of a job under `identity run`, made of the snapshots of its processes."""

import contextlib
from collections.abc import Iterable, Sequence
from itertools import chain

from identity.audit import workers
from identity.audit.collect import hardware, sources
from identity.audit.collect.environment import SELECT_DEVICES
from identity.audit.collect.snapshots import Folder, Snapshot
from identity.audit.model import Report, Runtime, Worker
from identity.audit.observation import Observer, finish
from identity.findings import Finding, Severity
from identity.records import replace
from identity.text import some


class Job:
    """Remembers what it has worked out, since a job's report is made again and again."""

    def __init__(self) -> None:
        self._observer = Observer()
        self._hardware: dict[tuple[str | None, ...], hardware.Hardware] = {}
        self._observed: dict[str, tuple[Snapshot, Runtime, list[Finding]]] = {}

    def report(
        self,
        main: Snapshot,
        others: Iterable[Snapshot] | None,
        findings: Iterable[Finding] = (),
        *,
        with_store: bool = True,
    ) -> Report:
        """`others` is None if they could not be recorded."""
        processes = [main, *filter(does_work, others or ())]
        observed = list(map(self._observe, processes))
        self._observed = {snapshot.key: self._observed[snapshot.key] for snapshot in processes}
        (runtime, *of_workers), noticed = zip(*observed, strict=True)
        merged = workers.merge(map(Worker, of_workers, (s.role for s in processes[1:])))
        merged = tuple(map(_without_an_empty_inside, merged))
        findings = [*findings, *(_unseen(worker) for worker in merged if not worker.runtime.live)]
        draft = Report(
            runtime,
            sources.distinct(compiler for s in processes for compiler in s.compilers),
            pid=main.process.pid,
            workers=None if others is None else merged,
            trace=main.trace,
        )
        return finish(draft, [*chain(*noticed), *findings], with_store=with_store)

    def _observe(self, snapshot: Snapshot) -> tuple[Runtime, list[Finding]]:
        known = self._observed.get(snapshot.key)
        if not known or known[0] is not snapshot:
            variables = snapshot.process.environment
            selection = tuple(map(variables.get, SELECT_DEVICES))
            if selection not in self._hardware:
                self._hardware[selection] = hardware.with_variables(variables)
            seen = snapshot.process, self._hardware[selection], snapshot.live, snapshot.versions
            known = self._observed[snapshot.key] = snapshot, *self._observer.observe(*seen)
        return known[1:]


def _without_an_empty_inside(worker: Worker) -> Worker:
    """The monitor's snapshot of a process that cannot record itself has nothing of its inside."""
    live = worker.runtime.live
    is_empty = live and live.modules is None
    return replace(worker, runtime=replace(worker.runtime, live=None)) if is_empty else worker


def _unseen(worker: Worker) -> Finding:
    message = f"of the worker {worker.role}, only the libraries and variables are recorded"
    remedy = "If it is Python, start it with the script's own, and without -E, -I or -S."
    return Finding("worker-unseen", message, remedy=remedy)


def does_work(snapshot: Snapshot) -> bool:
    """Not so a helper such as multiprocessing's resource tracker, or a build tool."""
    live = snapshot.live
    has_code = snapshot.process.with_device_code or live.modules or live.artifacts
    return bool(has_code or snapshot.versions or live.policies)


def unfinished(snapshots: Sequence[Snapshot]) -> list[Finding]:
    """For the processes of which the report may lack the last moments."""
    roles = list(dict.fromkeys(snapshot.role for snapshot in filter(does_work, snapshots)))
    if not roles:
        return []
    message = f"{some(roles)} was killed or still ran, so what it did last may be missing"
    remedy = "Nothing, unless that matters: a process is recorded about once a second."
    return [Finding("run-unfinished", message, None, None, Severity.INFO, remedy)]


def of_process(pid: int) -> Report | None:
    """None unless it is in a job. The report of a job's first process has the workers too."""
    if not (found := Folder.of(pid)):
        return None
    folder, key = found
    with contextlib.suppress(OSError):  # The job has just ended.
        late, snapshots = folder.refresh(), folder.read()
        for snapshot in snapshots:
            if snapshot.key == key:
                others = [s for s in snapshots if s.key != key] if snapshot.is_main else None
                report = Job().report(snapshot, others, unfinished(late), with_store=False)
                return replace(report, pid=pid)
    return None
