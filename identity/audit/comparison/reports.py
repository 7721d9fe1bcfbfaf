"""What differs between two reports, with what can change results first."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from identity.audit.comparison import choices, code, scope
from identity.audit.comparison.changes import Change, spell
from identity.audit.model import Graph, Live, Report, Runtime, Worker
from identity.records import Difference, diff, replace
from identity.text import count, some

# Causes come before effects, and what a user chose before what came with the machine.
_AREAS = {
    "stale": "replay",
    "policies": "policy",
    "settings": "setting",
    "environment": "variable",
    "modules": "code",
    "compilers": "compiler",
    "tools": "compiler",
    "sources": "source",
    "artifacts": "artifact",
    "frameworks": "framework",
    "libraries": "library",
    "driver": "driver",
    "devices": "device",
    "host": "host",
    "live": "process",
    "workers": "worker",
    "choices": "choice",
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
_NO_KEY = (
    "A source that does not compile, is missing or cannot be cached has no key: mend its findings."
)
_NO_HASH = "A file that is unreadable, or was replaced once loaded, has no hash: see the findings."
_NO_SETTING = "A setting that cannot be read leaves its policy without a digest: see the findings."
_REMEDIES = {"sources": _NO_KEY, "artifacts": _NO_KEY, "policies": _NO_SETTING}
_OTHER_VIEW = "Only a report from inside a process has these; compare two reports of one kind."


def compare(before: Report | Runtime, after: Report | Runtime) -> tuple[Change, ...]:
    """Every difference between two reports, or two runtimes: worst first."""
    a, b = (Report(side) if isinstance(side, Runtime) else side for side in (before, after))
    a, b, unrecorded = scope.common(a, b)
    found = _of_process(a, b)
    found += [*_of_workers(a.workers or (), b.workers or (), set(found)), *unrecorded]
    found.sort(key=lambda c: (not c.matters, c.unknown, not c.recorded, _RANK.index(c.area)))
    return tuple(found)


def _of_process(a: Report, b: Report) -> list[Change]:
    libraries, rebuilt = code.rebuilt(a.runtime.libraries, b.runtime.libraries)
    b = replace(b, runtime=replace(b.runtime, libraries=libraries))
    return [*_of_fields(a, b), *rebuilt, *_of_live(a.runtime.live, b.runtime.live)]


def _of_workers(a: Sequence[Worker], b: Sequence[Worker], told: set[Change]) -> Iterator[Change]:
    """A change that the job's first process has too is not told again."""
    for before, after in _pairs(a, b):
        if before and after:
            is_sampled = not (before.runtime.live or after.runtime.live)
            for change in compare(before.runtime, after.runtime):
                if change.matters and change not in told:
                    change = replace(
                        change, subject=f"{change.subject}, in the worker {after.role}"
                    )
                    yield _as_sampled(change) if is_sampled and change.area == "library" else change
        elif worker := before or after:
            sides = ("ran", "absent") if before else ("absent", "ran")
            change = Change("worker", worker.role, *sides)
            yield change if worker.runtime.live else _as_sampled(change)


def _as_sampled(change: Change) -> Change:
    """A look from outside can miss a process, or a library, that was there only briefly."""
    if "absent" not in (change.before, change.after):
        return change
    before, after = (s.replace("absent", scope.NOT_RECORDED) for s in (change.before, change.after))
    return replace(change, before=before, after=after, matters=False, recorded=False)


def _pairs(
    a: Sequence[Worker], b: Sequence[Worker]
) -> Iterator[tuple[Worker | None, Worker | None]]:
    """Each worker with the most similar of its role on the other side, and then with any left."""

    def nearest(worker: Worker, others: Sequence[Worker]) -> Worker | None:
        alike = [other for other in others if other.role == worker.role]
        if len(alike) > 1:
            alike.sort(key=lambda o: sum(c.matters for c in compare(worker.runtime, o.runtime)))
        return alike[0] if alike else None

    forth, back = [(x, nearest(x, b)) for x in a], [(nearest(y, a), y) for y in b]
    yield from {(id(x), id(y)): (x, y) for x, y in (*forth, *back) if x and y}.values()
    yield from zip_longest((x for x, y in forth if not y), (y for x, y in back if not x))


def _of_fields(a: Report, b: Report) -> Iterator[Change]:
    found = []
    for difference in diff(_comparable(a, b), _comparable(b, a)):
        path = difference.path
        while path[0] in ("runtime", "live"):
            path = path[1:]
        if not (path[0] in ("sources", "artifacts") and path[2:3] and path[2] in _NOT_COMPARED):
            found.append(replace(difference, path=path))
    values = {difference.path: difference for difference in found}
    causes = defaultdict[tuple[str, ...], set[str]](set)
    for difference in found:
        if difference.matters:
            causes[difference.path[:2]].update(difference.path[2:3])
    for difference in found:
        if not _is_implied(difference, causes, values):
            yield _change(difference, values)


def _comparable(report: Report, other: Report) -> Report:
    """The report without what depends on the audit's run, or is compared in a way of its own."""
    live, theirs = report.runtime.live, other.runtime.live
    runtime = replace(
        report.runtime,
        live=live and theirs and _comparable_live(live, theirs),
        libraries=tuple(replace(library, code=None) for library in report.runtime.libraries),
    )
    # A report from outside shows no artifact, and so no compiler of one.
    if live and other.pid and not theirs:
        report = replace(report, compilers=())
    of_the_audit = dict.fromkeys(("store", "remote", "ledger", "pid", "workers", "trace"))
    return replace(report, runtime=runtime, findings=(), created="", **of_the_audit)


def _comparable_live(live: Live, theirs: Live) -> Live:
    """A policy's added field shows its default only if the other side has another value for it."""
    stated = {(policy.name, field) for policy in theirs.policies for field in policy.fields}
    policies = []
    for policy in live.policies:
        shown = {f: value for f, value in policy.defaults.items() if (policy.name, f) in stated}
        policies.append(replace(policy, fields={**policy.fields, **shown}, defaults={}))
    return Live(tuple(policies), live.artifacts, (), live.settings, tools=live.tools)


def _is_implied(
    one: Difference,
    causes: Mapping[tuple[str, ...], set[str]],
    values: Mapping[tuple[str, ...], Difference],
) -> bool:
    """Whether another difference gives the cause, as a header does for the key that changed."""
    *parent, field = one.path
    if field == "version" and (content := values.get((*parent, "sha256"))):
        return not content.unknown
    if field in ("sha256", "manifest", "roots") and (built := values.get((*parent, "artifact"))):
        return built.unknown  # A compile that failed left no record of what it read.
    if len(parent) != 2 or one.unknown or _SUMMARIES.get(_AREAS[parent[0]]) != field:
        return False
    return bool(causes[tuple(parent)] - {field, "artifact"})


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
        case ["cpu"]:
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
    own = sorted({*names} - {*others})
    return some([name.partition(":")[2] or name for name in own]) or "no others"


def _of_live(a: Live | None, b: Live | None) -> Iterator[Change]:
    if a and b:
        yield from code.changes(a, b)
        yield from choices.changes(a.choices or (), b.choices or ())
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
    if not found and a.digest != b.digest and a.launches.diff(b.launches):
        digests = spell(a.launches.digest), spell(b.launches.digest)
        yield Change("graph", f"{name.removeprefix('graph ')} nesting", *digests)
    if a.place != b.place:
        yield Change("graph", f"{name.removeprefix('graph ')} place", a.place, b.place, False)
