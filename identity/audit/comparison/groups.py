"""Two reports or more: which are the same, which are the odd ones, and the verdict."""

from collections.abc import Mapping, Sequence

from identity.audit.comparison import scope
from identity.audit.comparison.changes import Change
from identity.audit.comparison.reports import compare
from identity.audit.model import Report
from identity.records import record
from identity.text import count, some
from identity.trace.divergence.result import Divergence


@record("identity.report-group")
class Group:
    """Reports that are the same. `identity` is the digest of the first."""

    members: tuple[str, ...]
    identity: str
    changes: tuple[Change, ...]  # from the largest group to this one


@record("identity.comparison")
class Comparison:
    same: bool
    verdict: str
    odd: tuple[str, ...]  # the reports outside a group that is larger than any other
    groups: tuple[Group, ...]  # largest first
    # The rest is what the reports' traces show.
    divergence: Divergence | None = None
    steps_agreed: int | None = None
    nondeterministic: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def group(reports: Mapping[str, Report], *, with_results: bool = False) -> Comparison:
    """Two or more reports, by name. Of groups of one size, the first given is the reference."""
    members: dict[str, list[str]] = {}
    for name, report in reports.items():
        members.setdefault(report.digest, []).append(name)
    ranked = sorted(members.items(), key=lambda item: -len(item[1]))
    result = _against_first(ranked, reports, with_results)
    if result.same and len(ranked) > 2:
        # Two reports that are the same as an older one can still differ from each other.
        ranked.sort(key=lambda item: _detail(reports[item[1][0]]), reverse=True)
        return _against_first(ranked, reports, with_results)
    return result


def _detail(report: Report) -> tuple[object, ...]:
    """A report with fewer kernels has fewer of an autotuner's candidates, and so says more."""
    kernels = report.runtime.live.kernels if report.runtime.live else None
    parts = report.runtime.version, report.workers is not None, kernels is not None
    return *parts, -len(kernels or ())


def _against_first(
    ranked: Sequence[tuple[str, list[str]]], reports: Mapping[str, Report], with_results: bool
) -> Comparison:
    (identity, usual), *rest = ranked
    reference, others, alike = reports[usual[0]], [], []
    for digest, names in rest:
        changes = compare(reference, reports[names[0]])
        if any(change.matters for change in changes):
            others.append(Group(tuple(names), digest, changes))
        else:
            alike += names
    usual = usual + alike
    # If all reports are in one group, we compare two of them to show what is unknown or incidental.
    own = () if others else compare(reference, reports[usual[1]])
    groups = (Group(tuple(usual), identity, own), *others)
    same = not any(change.matters for group in groups for change in group.changes)
    has_majority = others and len(usual) > len(others[0].members)
    odd = tuple(name for name in reports if name not in usual) if has_majority else ()
    compared = scope.statement(list(reports.values()), with_results=with_results)
    return Comparison(same, _verdict(groups, odd, compared), odd, groups)


def _verdict(groups: Sequence[Group], odd: Sequence[str], compared: str) -> str:
    total = sum(len(group.members) for group in groups)
    if odd:
        verb = "is the odd one" if len(odd) == 1 else "are the odd ones"
        return f"{some(list(odd))} {verb} among {total} reports."
    if total > 2 and len(groups) > 1:
        return f"The {total} reports fall into {len(groups)} groups, with no majority."
    serious = [change for change in groups[-1].changes if change.matters]
    if known := sum(not change.unknown for change in serious):
        return f"{count(known, 'difference')} can change results."
    if serious:
        return "Nothing is known to differ, but with unknown parts they cannot be called the same."
    return f"The same, as far as they were compared.\n{compared}"
