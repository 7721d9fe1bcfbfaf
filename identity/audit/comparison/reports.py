"""What differs between reports, with what can change results first."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from identity.audit.comparison.changes import Change, spell
from identity.audit.model import Graph, Live, Report, Runtime
from identity.records import Difference, diff, record, replace
from identity.text import count, some

# Causes come before effects, and what a user chose before what came with the machine.
_AREAS = {
    "policies": "policy",
    "environment": "variable",
    "compilers": "compiler",
    "sources": "source",
    "artifacts": "artifact",
    "frameworks": "framework",
    "libraries": "library",
    "driver": "driver",
    "devices": "device",
    "host": "host",
    "live": "process",
    "graphs": "graph",
    "kernels": "kernel",
    "placement": "variable",
    "helpers": "library",
    "other_compilers": "unused compiler",
}
_RANK = list(_AREAS.values())
# These fields of a source depend on the run, and not on the source.
_NOT_COMPARED = ("origin", "findings", "reproduced", "size")
_SUMMARIES = {"policy": "digest", "source": "key", "artifact": "key"}
_NO_KEY = "A source that does not compile, or cannot be cached, has no key: mend its findings."
_NO_HASH = "A file that is unreadable, or was replaced once loaded, has no hash: see the findings."
_NO_SETTING = "A setting that cannot be read leaves its policy without a digest: see the findings."
_REMEDIES = {"sources": _NO_KEY, "artifacts": _NO_KEY, "policies": _NO_SETTING}
_OTHER_VIEW = "Only a report from inside a process has these; compare two reports of one kind."


@record("identity.report-group")
class Group:
    """Reports with one identity digest."""

    members: tuple[str, ...]
    identity: str
    changes: tuple[Change, ...]  # from the largest group to this one


@record("identity.comparison")
class Comparison:
    same: bool
    verdict: str
    odd: tuple[str, ...]  # the reports outside a group that is larger than any other
    groups: tuple[Group, ...]  # largest first


def compare(before: Report | Runtime, after: Report | Runtime) -> tuple[Change, ...]:
    """Every difference between two reports, or two runtimes: worst first."""
    a, b = (Report(side) if isinstance(side, Runtime) else side for side in (before, after))
    found = [*_of_fields(a, b), *_of_live(a.runtime.live, b.runtime.live)]
    return tuple(sorted(found, key=lambda c: (not c.matters, c.unknown, _RANK.index(c.area))))


def group(reports: Mapping[str, Report]) -> Comparison:
    """Two or more reports, by name. Of groups of one size, the first given is the reference."""
    members: dict[str, list[str]] = {}
    for name, report in reports.items():
        members.setdefault(report.digest, []).append(name)
    ranked = sorted(members.items(), key=lambda item: -len(item[1]))
    usual = ranked[0][1]
    reference = reports[usual[0]]

    def changes(names: list[str]) -> tuple[Change, ...]:
        if names is not usual:
            return compare(reference, reports[names[0]])
        # If all reports are in one group, we compare two of them to show what is unknown or
        # incidental.
        return compare(reference, reports[names[1]]) if len(ranked) == 1 else ()

    groups = tuple(Group(tuple(names), identity, changes(names)) for identity, names in ranked)
    same = not any(change.matters for group in groups for change in group.changes)
    has_majority = len(ranked) > 1 and len(usual) > len(ranked[1][1])
    odd = tuple(name for name in reports if name not in usual) if has_majority else ()
    return Comparison(same, _verdict(groups, odd, reference), odd, groups)


def _verdict(groups: Sequence[Group], odd: Sequence[str], reference: Report) -> str:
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
    if reference.pid and not reference.runtime.live:
        return "The same, as far as shows from outside: policies and graphs were not compared."
    return "The same: nothing differs that can change results."


def _of_fields(a: Report, b: Report) -> Iterator[Change]:
    found = []
    for difference in diff(_comparable(a, b), _comparable(b, a)):
        path = difference.path
        while path[0] in ("runtime", "live"):
            path = path[1:]
        if not (path[0] in ("sources", "artifacts") and path[2:3] and path[2] in _NOT_COMPARED):
            found.append(replace(difference, path=path))
    values = {difference.path: difference for difference in found}
    for difference in found:
        if not _is_implied(difference, found, values):
            yield _change(difference, values)


def _comparable(report: Report, other: Report) -> Report:
    """The report without what depends on the audit's run, and without graphs, which are aligned."""
    live, theirs = report.runtime.live, other.runtime.live
    runtime = replace(report.runtime, live=live and theirs and _comparable_live(live, theirs))
    # A report from outside shows no artifact, and so no compiler of one.
    if live and other.pid and not theirs:
        report = replace(report, compilers=())
    return replace(
        report, runtime=runtime, store=None, ledger=None, findings=(), pid=None, created=""
    )


def _comparable_live(live: Live, theirs: Live) -> Live:
    """A policy's added field shows its default only if the other side has another value for it."""
    stated = {(policy.name, field) for policy in theirs.policies for field in policy.fields}
    policies = []
    for policy in live.policies:
        shown = {f: value for f, value in policy.defaults.items() if (policy.name, f) in stated}
        policies.append(replace(policy, fields={**policy.fields, **shown}, defaults={}))
    return replace(live, policies=tuple(policies), graphs=())


def _is_implied(
    one: Difference, found: Sequence[Difference], values: Mapping[tuple[str, ...], Difference]
) -> bool:
    """Whether another difference gives the cause, as a header does for the key that changed."""
    *parent, field = one.path
    if field == "version" and (content := values.get((*parent, "sha256"))):
        return not content.unknown
    if field in ("sha256", "manifest", "roots") and (built := values.get((*parent, "artifact"))):
        return built.unknown  # A compile that failed left no record of what it read.
    if len(parent) != 2 or one.unknown or _SUMMARIES.get(_AREAS[parent[0]]) != field:
        return False
    return any(
        other.matters
        and list(other.path[:2]) == parent
        and other.path[2] not in (field, "artifact")
        for other in found
    )


def _change(one: Difference, values: Mapping[tuple[str, ...], Difference]) -> Change:
    area, *words = one.path
    if area.endswith("compilers") and words[1:2] == ["parts"]:
        del words[1]
    missing = "unknown" if one.unknown else "absent"
    before, after = (_spell(side, missing) for side in (one.before, one.after))
    match words:
        case [name, "fields", *rest]:
            words = [name, *rest]
        case [name, "manifest", "files", header]:
            words = [name, "header", header.partition(":")[2]]
        case [name, "manifest", "absent"]:
            words = [name, "paths that must stay absent"]
            before, after = _only_in(one.before, one.after), _only_in(one.after, one.before)
        case [name, "sha256"] if area in ("sources", "artifacts"):
            words = [name, "text"]
        case [*names, "sha256"]:
            words = names
            if (version := values.get((*one.path[:-1], "version"))) and not one.unknown:
                before, after = f"{version.before} ({before})", f"{version.after} ({after})"
    remedy = _REMEDIES.get(area, _NO_HASH) if one.unknown else ""
    return Change(_AREAS[area], " ".join(words), before, after, one.matters, one.unknown, remedy)


def _spell(value: Any, missing: str) -> str:
    if isinstance(value, dict):  # This is a whole record that only one side has.
        telling = ("version", "kernel_module", "sha256", "digest")
        return " ".join(spell(value[f]) for f in telling if value.get(f)) or spell(
            value.get("name", "present")
        )
    return spell(value, missing)


def _only_in(names: list[str], others: list[str]) -> str:
    return some([name.partition(":")[2] for name in sorted({*names} - {*others})]) or "no others"


def _of_live(a: Live | None, b: Live | None) -> Iterator[Change]:
    if a and b:
        for number, pair in enumerate(zip_longest(a.graphs, b.graphs), 1):
            yield from _of_graphs(f"graph {number}", *pair)
    elif a or b:
        before, after = ("seen" if side else "unknown" for side in (a, b))
        subject = "policies, artifacts and graphs"
        yield Change("process", subject, before, after, unknown=True, remedy=_OTHER_VIEW)


def _of_graphs(name: str, a: Graph | None, b: Graph | None) -> Iterator[Change]:
    if not (a and b):
        before, after = (count(len(g.launches), "node") if g else "absent" for g in (a, b))
        yield Change("graph", name.removeprefix("graph "), before, after)
        return
    # Only reports with graphs pay for this import, which brings in NumPy.
    from identity.audit.comparison import alignment

    found = list(alignment.changes(name, alignment.align(a.launches, b.launches)))
    yield from found
    if not found and a.launches.digest != b.launches.digest and a.launches.diff(b.launches):
        digests = spell(a.launches.digest), spell(b.launches.digest)
        yield Change("graph", f"{name.removeprefix('graph ')} nesting", *digests)
    if a.place != b.place:
        yield Change("graph", f"{name.removeprefix('graph ')} place", a.place, b.place, False)
