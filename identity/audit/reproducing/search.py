"""First the step, and then the operation.

Only one run goes on at a time, since two may not fit on the GPU, and may write the same files.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count as numbers
from pathlib import Path
from typing import Any, NamedTuple

from identity.audit import document, pinning
from identity.audit.comparison import runs
from identity.audit.comparison.reports import compare
from identity.audit.comparison.runs import Saved
from identity.audit.model import Report
from identity.audit.reproducing.attempt import Attempt
from identity.errors import InputError
from identity.records import replace
from identity.trace import folder
from identity.trace.divergence import jobs
from identity.trace.divergence.causes.knowledge import Difference
from identity.trace.divergence.result import Outcome
from identity.trace.file import Trace
from identity.trace.model import End, Step

# The first run has this many seconds after its first step, or as long as it took to get there.
# While the runs agree, each new one goes on this many times as long as the last.
_FIRST_BUDGET, _GROWTH = 5, 4
_TRIES = 3  # A nondeterministic pair of runs may part at another step each time.
_NAMES = "one run", "the other"

Run = Mapping[int | str, Trace]
Progress = Callable[[str, bool], None]  # takes a line, and whether it replaces the last


class _Reach(NamedTuple):
    steps: int  # that each process has done
    level: int


class Search:
    def __init__(
        self, command: Sequence[str], scratch: Path, steps: int | None, progress: Progress
    ) -> None:
        self._command, self._scratch, self._steps, self._say = command, scratch, steps, progress
        self._numbers = numbers(1)

    def between_runs(self) -> Outcome:
        outcome, run, reports = self._find_step()
        if not (outcome.divergence and outcome.divergence.tensors):
            return outcome
        # Two more runs might happen to tune alike, so each makes the choices of one of those two.
        tuned = _tuning(reports)
        pins = reports if tuned else [None, None]
        wanted, listed, level = set[int](), list[str](), _reach(run).level
        for _ in range(_TRIES):
            wanted |= _steps_to_trace(outcome)
            first, second = (self._with_operations(wanted, level, len(run), pin) for pin in pins)
            closer = jobs.compare(first, second, _NAMES, tuned)
            listed += jobs.nondeterministic(_steps_of(first), _steps_of(second))
            if closer.divergence and closer.agreed in wanted:
                return closer._replace(nondeterministic=list(dict.fromkeys(listed)))
            if closer.divergence:
                outcome = closer
            elif listed:
                break
        note = "When their operations were traced, the runs did not part at this step."
        return _unexplained(outcome, listed, note, None)

    def against(self, job: Sequence[Saved], name: str) -> Outcome:
        theirs, names = runs.traces_of(job), (name, "this run")
        if not theirs:
            raise InputError(f"the trace of {name} has no step")
        traced = {step.number for step in _steps_of(theirs) if step.operations is not None}
        reach = _reach(theirs)
        is_whole = all(trace.is_finished for trace in theirs.values())
        enough = min(filter(None, [self._steps, None if is_whole else reach.steps]), default=None)
        with self._start(f"comparing with {name}", operations=_ranges(traced)) as run:
            for _ in run.watch():
                outcome = self._compare(theirs, run.traces(), names)
                if _is_settled(outcome, run.traces(), theirs) or (
                    enough and outcome.agreed >= enough
                ):
                    break
            report = run.report() if outcome.divergence else None
        found = runs.differences(compare(job[0].report, report)) if report else []
        outcome = self._judged(jobs.compare(theirs, run.traces(), names, found))
        if not (outcome.divergence and outcome.divergence.tensors):
            return outcome
        # Repeating could change an operation with a state of its own, so it has a run to itself.
        wanted = _steps_to_trace(outcome)
        again = self._with_operations(wanted, reach.level, len(theirs), report)
        listed = jobs.nondeterministic(_steps_of(again))
        if outcome.agreed in traced:
            closer = jobs.compare(theirs, again, names, found)
            is_alike = closer.divergence and closer.divergence.where == outcome.divergence.where
            return (closer if is_alike else outcome)._replace(nondeterministic=listed)
        steps = ",".join(map(str, sorted(wanted)))
        remedy = f"To name the operation, make {name} again with identity run --trace-ops {steps}."
        return _unexplained(outcome, listed, None, remedy)

    def _find_step(self) -> tuple[Outcome, Run, Sequence[Report | None]]:
        """Each run is compared with the last as it goes, and then goes further.

        If they part, the reports of the two come with the outcome.
        """
        earlier: Run | None = None
        attempts: list[Attempt] = []

        def judged(later: Run) -> tuple[Outcome, Run, Sequence[Report | None]]:
            assert earlier is not None
            if not self._limited(outcome := jobs.compare(earlier, later, _NAMES)).divergence:
                return self._judged(outcome), earlier, ()
            reports = [attempt.report() for attempt in attempts[-2:]]
            return jobs.compare(earlier, later, _NAMES, _tuning(reports)), earlier, reports

        is_whole, budget = False, 0.0
        while True:
            began, deadline = time.monotonic(), None
            with self._start(
                "comparing its steps" if earlier is not None else "tracing its steps"
            ) as run:
                attempts.append(run)
                for _ in run.watch():
                    now, traces = time.monotonic(), run.traces()
                    done = _reach(traces).steps
                    self._say(f"step {done}", True)
                    if earlier is not None and _is_settled(
                        self._compare(earlier, traces), traces, earlier
                    ):
                        return judged(traces)
                    if self._steps and done >= self._steps:
                        break
                    if done and deadline is None:
                        budget = budget * _GROWTH or max(_FIRST_BUDGET, now - began)
                        deadline = now + budget
                    is_ahead = earlier is None or done > _reach(earlier).steps
                    is_ending = all(trace.is_finished for trace in traces.values())
                    if deadline and now > deadline and is_ahead and not (is_whole or is_ending):
                        break
            if is_whole:
                if not run.traces():
                    raise InputError(
                        "the second run did no step; did it resume from the first's checkpoint?"
                    )
                return judged(run.traces())
            if not (earlier := run.traces()):
                raise InputError(
                    "the script called no module and stepped no optimizer, so it has no step to "
                    "compare; import torch in it, and give its results to identity.trace.note()"
                )
            is_whole = run.has_ended or bool(self._steps and _reach(earlier).steps >= self._steps)

    def _compare(self, first: Run, second: Run, names: tuple[str, str] = _NAMES) -> Outcome:
        return self._limited(jobs.compare(first, second, names))

    def _limited(self, outcome: Outcome) -> Outcome:
        if not self._steps or outcome.agreed < self._steps:
            return outcome
        summary = f"The first {self._steps} steps agree." if self._steps > 1 else "Step 0 agrees."
        return Outcome(True, self._steps, None, summary, (), outcome.notes, ())

    def _judged(self, outcome: Outcome) -> Outcome:
        outcome = self._limited(outcome)
        if not (outcome.is_same or outcome.divergence):
            raise InputError(" ".join([outcome.summary, *outcome.notes]))
        return outcome

    def _with_operations(
        self, steps: set[int], level: int, processes: int, pin: Report | None
    ) -> Run:
        last = max(steps)
        plan = {"operations": _ranges(steps), "repeat": True, "level": level, "last": last}
        with self._start(f"tracing the operations of step {last}", pin, **plan) as run:
            for _ in run.watch():
                done = _reach(traces := run.traces()).steps
                self._say(f"step {done}", True)
                if done > last and len(traces) >= processes:
                    break
        return run.traces()

    def _start(self, purpose: str, pin: Report | None = None, **options: Any) -> Attempt:
        number = next(self._numbers)
        self._say(f"Run {number}: {purpose}", False)
        report = self._scratch / f"run{number}.json"
        command = self._command
        if pin and pinning.is_pinnable(pin):
            document.write(pin, path := self._scratch / f"pin{number}.json")
            command = ["--pin", str(path), *command]
        return Attempt(command, report, folder.begin(report)._replace(**options))


def _tuning(reports: Sequence[Report | None]) -> list[Difference]:
    """Two runs of one script were stopped at different points, so nothing else is compared."""
    first, second = reports
    changes = compare(first, second) if first and second else ()
    return [each for each in runs.differences(changes) if each.area == "choice"]


def _steps_of(run: Run) -> Iterable[Step]:
    return (step for trace in run.values() for step in trace.steps())


def _reach(run: Run) -> _Reach:
    """A launcher or a helper may have a trace with no step."""
    ends = [[step.end for step in trace.steps() if step.end != End.EXIT] for trace in run.values()]
    ends = [each for each in ends if each]
    return _Reach(min(map(len, ends), default=0), min((each[0] for each in ends), default=0))


def _is_settled(outcome: Outcome, run: Run, other: Run) -> bool:
    """Whether the runs have parted, and every rank has got that far."""
    if not outcome.divergence or len(run) < len(other):
        return False
    return len(run) == 1 or _reach(run).steps > outcome.agreed


def _steps_to_trace(outcome: Outcome) -> set[int]:
    """The step before shows what was loaded ahead, and what a tensor held before it changed."""
    assert outcome.divergence
    return {outcome.divergence.step or 0, max(outcome.agreed - 1, 0), outcome.agreed}


def _ranges(steps: Iterable[int]) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for step in sorted(steps):
        found.append((found.pop()[0] if found and found[-1][1] == step - 1 else step, step))
    return found


def _unexplained(
    outcome: Outcome, listed: Iterable[str], note: str | None, remedy: str | None
) -> Outcome:
    assert outcome.divergence
    divergence = outcome.divergence
    if remedy or not divergence.cause:
        divergence = replace(divergence, remedy=remedy)
    return outcome._replace(
        divergence=divergence,
        nondeterministic=list(dict.fromkeys(listed)),
        notes=[*filter(None, [note]), *outcome.notes],
    )
