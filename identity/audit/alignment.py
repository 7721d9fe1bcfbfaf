"""Two launch sets side by side: which launch became which."""

import difflib
import enum
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from identity.audit.changes import Change, count, spell
from identity.graph.launches import Child, KernelLaunch, LaunchSet, Node, Other, brief
from identity.records import Difference, diff, replace

_MAX_ALIGNED = 5000  # difflib is quadratic in a graph's repeated layers


class Status(enum.StrEnum):
    SAME = "same"
    UNKNOWN = "unknown"  # alike, but its code or content is not known
    CHANGED = "changed"  # the same kernel, launched differently or with other code
    REPLACED = "replaced"
    REMOVED = "removed"
    ADDED = "added"


class Step(NamedTuple):
    before: Node | None
    after: Node | None
    status: Status
    details: tuple[Difference, ...] = ()


def align(before: LaunchSet, after: LaunchSet) -> list[Step]:
    a, b = flat(before), flat(after)
    names_a, names_b = list(map(_name, a)), list(map(_name, b))
    pairs: list[tuple[Node | None, Node | None]] = list(zip_longest(a, b))
    if names_a != names_b and len(pairs) <= _MAX_ALIGNED:
        blocks = difflib.SequenceMatcher(None, names_a, names_b, autojunk=False).get_opcodes()
        matched = [pair for _, i, j, k, m in blocks for pair in zip_longest(a[i:j], b[k:m])]
        # difflib takes the longest match first, and so may pair one layer with the next.
        pairs = min(pairs, matched, key=_mismatches)
    return [_step(*pair) for pair in pairs]


def flat(launches: LaunchSet) -> list[Node]:
    return [replace(n, nodes=()) if isinstance(n, Child) else n for n in launches.walk()]


def changes(graph: str, steps: Sequence[Step]) -> Iterator[Change]:
    """One for each kind of change, however many layers repeat it."""
    kinds = Counter[tuple[Status, str, str, str]]()
    examples: dict[tuple[Status, str, str, str], Difference] = {}
    for step in steps:
        before, after = _briefly(*(node.name if node else "absent" for node in step[:2]))
        if step.status in (Status.REPLACED, Status.REMOVED, Status.ADDED):
            kinds[step.status, before, after, ""] += 1
        for field, detail in {d.path[0]: d for d in reversed(step.details)}.items():
            kinds[step.status, before, after, field] += 1
            examples.setdefault((step.status, before, after, field), detail)
    # Another kernel is the news; renumbered memory and dependencies follow from it.
    for kind in sorted(kinds, key=lambda kind: kind[0] is Status.CHANGED):
        status, before, after, _ = kind
        launches = count(kinds[kind], "launch", "launches")
        if example := examples.get(kind):
            subject = f"{graph}, {launches} of {before}: {' '.join(example.path)}"
            yield Change("kernel", subject, spell(example.before), spell(example.after))
        else:
            yield Change("kernel", f"{graph}, {launches} {status}", before, after)
    if unknown := sum(step.status is Status.UNKNOWN for step in steps):
        subject = f"{graph}, the code of {count(unknown, 'launch', 'launches')}"
        yield Change("kernel", subject, "unknown", "unknown", unknown=True)


def _briefly(a: str, b: str) -> tuple[str, str]:
    """Two instances of a template may differ only after the point where names are cut."""
    if a != b and brief(a) == brief(b):
        start = next(at for at, (x, y) in enumerate(zip_longest(a, b)) if x != y) - 15
        a, b = (f"{name[:40]}...{name[start:]}" for name in (a, b))
    return brief(a), brief(b)


def _name(node: Node | None) -> str | None:
    if isinstance(node, KernelLaunch):
        return node.symbol
    return node.name if node else None


def _mismatches(pairs: list[tuple[Node | None, Node | None]]) -> int:
    return sum(_name(a) != _name(b) for a, b in pairs)


def _step(a: Node | None, b: Node | None) -> Step:
    if a is None or b is None:
        return Step(a, b, Status.ADDED if b else Status.REMOVED)
    if type(a) is not type(b) or _name(a) != _name(b):
        return Step(a, b, Status.REPLACED)
    found = [difference for difference in diff(a, b) if difference.matters]
    if details := tuple(d for d in found if not d.unknown):
        return Step(a, b, Status.CHANGED, details)
    hidden = found or (isinstance(a, Other) and a.opaque)
    return Step(a, b, Status.UNKNOWN if hidden else Status.SAME)
