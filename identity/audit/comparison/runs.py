"""Reports together with their traces: of runs, or of two jobs with a report for each rank."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from identity.audit import document
from identity.audit.comparison.changes import Change
from identity.audit.comparison.groups import Comparison, group
from identity.audit.comparison.reports import compare
from identity.audit.model import Report
from identity.errors import InputError
from identity.records import replace
from identity.text import some
from identity.trace import folder
from identity.trace.divergence import jobs
from identity.trace.divergence.causes.knowledge import Difference
from identity.trace.divergence.result import Outcome
from identity.trace.file import Trace

_RANK = re.compile(r"\.rank(\d+)\.")


class _Missing(InputError):
    """A report's trace is not to be found."""


class Saved(NamedTuple):
    name: str
    path: Path
    report: Report


class Result(NamedTuple):
    comparison: Comparison
    reports: Mapping[str, Report]  # those that it is of
    outcome: Outcome | None  # None unless two runs were traced


def of_reports(saved: Sequence[Saved]) -> Result:
    """Each trace is compared with the first, and the earliest divergence is given."""
    first, *others = [each for each in saved if each.report.trace] or saved[:1]
    outcomes = []
    for other in others:
        changes = compare(first.report, other.report)
        outcomes.append((other, _of_traces([first], [other], (first.name, other.name), changes)))
    outcome = None
    if outcomes:
        other, outcome = min(outcomes, key=lambda pair: (pair[1].is_same, pair[1].agreed))
        if len(saved) > 2 and not outcome.is_same:
            outcome = outcome._replace(summary=f"{first.name} and {other.name}: {outcome.summary}")
    return _result(saved, outcome, [each.name for each in saved if not each.report.trace])


def of_jobs(first: Path, second: Path) -> Result:
    ours, theirs = in_folder(first), in_folder(second)
    if len(ours) == len(theirs) == 1:
        return of_reports([*ours.values(), *theirs.values()])
    if ours.keys() != theirs.keys():
        odd = [(ours | theirs)[key].name for key in ours.keys() ^ theirs.keys()]
        raise InputError(f"the other folder has no report to match {some(sorted(odd))}")
    untraced = [each.name for each in (*ours.values(), *theirs.values()) if not each.report.trace]
    changes_of = cache(lambda key: compare(ours[key].report, theirs[key].report))
    outcome = None
    if not untraced:
        changes = [change for key in ours for change in changes_of(key)]
        outcome = _of_traces(ours.values(), theirs.values(), (str(first), str(second)), changes)
    rank = outcome.divergence.rank if outcome and outcome.divergence else None
    # The reports that are shown are the first two that differ, or those of the rank at fault.
    order = sorted(ours, key=lambda key: key != rank)
    shown = next((key for key in order if any(each.matters for each in changes_of(key))), order[0])
    pair = ours[shown], theirs[shown]
    return _result(pair, outcome, untraced if len(untraced) < 2 * len(ours) else [])


def in_folder(path: Path) -> dict[int | str, Saved]:
    """By rank, or else by name. A job's folder may hold other JSON, such as its configuration."""
    found: dict[int | str, Saved] = {}
    for file in sorted(path.glob("*.json"), key=lambda file: (len(file.name), file.name)):
        if (match := _RANK.search(file.name)) or document.is_report(file):
            if (key := int(match[1]) if match else file.name) in found:
                raise InputError(
                    f"{found[key].name} and {file} are of one rank; keep one job there"
                )
            found[key] = Saved(str(file), file, document.read(file))
    if not found:
        raise InputError(f"{path} has no report in it")
    return found


def traces_of(job: Iterable[Saved]) -> dict[int | str, Trace]:
    """Raises InputError if one is gone."""
    found: dict[int | str, Trace] = {}
    for name, path, report in job:
        if not report.trace:
            raise InputError(f"{name} has no trace; make it with identity run --trace")
        if (traces := folder.traces(report.trace, path)) is None:
            missing = Path(report.trace).parent.name
            raise _Missing(f"the trace of {name} is missing; put the folder {missing} beside it")
        found |= {f"{k} of {path.name}" if k in found else k: v for k, v in traces.items()}
    return found


def differences(changes: Iterable[Change]) -> list[Difference]:
    """What only one run has loaded may only show how far that run had got."""
    known = (change for change in changes if change.matters and not change.unknown)
    return [
        Difference(change.area, change.subject)
        for change in known
        if change.area == "variable" or "absent" not in (change.before, change.after)
    ]


def _of_traces(
    ours: Iterable[Saved],
    theirs: Iterable[Saved],
    names: tuple[str, str],
    changes: Iterable[Change],
) -> Outcome:
    try:
        return jobs.compare(traces_of(ours), traces_of(theirs), names, differences(changes))
    except _Missing as error:  # The reports can still be compared.
        return Outcome(False, 0, None, f"The results cannot be compared: {error}.")


def _result(saved: Sequence[Saved], outcome: Outcome | None, untraced: Sequence[str]) -> Result:
    reports = {each.name: each.report for each in saved}
    comparison = group(reports, with_results=outcome is not None)
    notes = [f"There is no trace of {some(untraced)}."] if untraced else []
    if outcome:
        is_same = comparison.same and outcome.is_same
        verdict = comparison.verdict
        if comparison.same and not outcome.is_same:
            verdict = "Nothing in the reports can change results."
        comparison = replace(
            comparison,
            same=is_same,
            verdict=f"{outcome.summary}\n{verdict}",
            divergence=outcome.divergence,
            steps_agreed=outcome.agreed,
            nondeterministic=tuple(outcome.nondeterministic),
            notes=(*outcome.notes, *notes),
        )
    elif any(each.report.trace for each in saved):
        comparison = replace(comparison, notes=tuple(notes))
    return Result(comparison, reports, outcome)
