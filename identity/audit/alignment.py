"""Two launch sets side by side: which launch became which."""

import difflib
import enum
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile, zip_longest
from operator import eq
from typing import NamedTuple

from identity.audit.changes import Change, count, spell
from identity.graph.launches import Child, KernelLaunch, LaunchSet, Node, Other, brief
from identity.records import Difference, diff, replace

_MAX_ALIGNED = 5000  # difflib is quadratic in a graph's repeated layers

_IDENTIFY = (
    "The driver does not say which code a kernel is. To have that recorded, start the job with "
    "`identity run`, or call identity.install() before it loads any kernel."
)
_OPAQUE = "The driver does not show what such a node does; compare what it runs yourself."

Pairs = list[tuple[Node | None, Node | None]]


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
    # Kernels that only one side has all count as one, so that replacements line up at once.
    shared = set(map(_name, a)) & set(map(_name, b))
    x, y = ([name if name in shared else None for name in map(_name, side)] for side in (a, b))
    head = _alike(x, y)
    tail = _alike(x[head:][::-1], y[head:][::-1])
    in_a, in_b = slice(head, len(a) - tail), slice(head, len(b) - tail)
    pairs = [
        *zip(a[:head], b[:head], strict=True),
        *_match(a[in_a], b[in_b], x[in_a], y[in_b]),
        *zip(a[in_a.stop :], b[in_b.stop :], strict=True),
    ]
    return [_step(*pair) for pair in pairs]


def _alike(a: Sequence[object], b: Sequence[object]) -> int:
    """How far the two begin alike."""
    return sum(takewhile(bool, map(eq, a, b)))


def _match(a: list[Node], b: list[Node], x: list[str | None], y: list[str | None]) -> Pairs:
    by_position: Pairs = list(zip_longest(a, b))
    if len(by_position) > _MAX_ALIGNED:
        return by_position
    blocks = difflib.SequenceMatcher(None, x, y, autojunk=False).get_opcodes()
    by_name = [pair for _, i, j, k, m in blocks for pair in zip_longest(a[i:j], b[k:m])]
    # difflib takes the longest match first, and so may pair one layer with the next.
    return min(by_position, by_name, key=lambda pairs: sum(_name(a) != _name(b) for a, b in pairs))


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
    yield from _unknown(graph, [step for step in steps if step.status is Status.UNKNOWN])


def _unknown(graph: str, steps: Sequence[Step]) -> Iterator[Change]:
    pairs = [
        (a, b) for a, b, *_ in steps if isinstance(a, KernelLaunch) and isinstance(b, KernelLaunch)
    ]
    if pairs:
        launches = count(len(pairs), "launch", "launches")
        subject = f"{graph}, the code of {launches}, first {brief(pairs[0][0].name, 50)}"
        before, after = (
            "known" if all(kernel.code for kernel in side) else "unknown"
            for side in zip(*pairs, strict=True)
        )
        yield Change("kernel", subject, before, after, unknown=True, remedy=_IDENTIFY)
    if opaque := [step.before.name for step in steps if isinstance(step.before, Other)]:
        subject = f"{graph}, the work of {count(len(opaque), 'node')}, first {opaque[0]}"
        yield Change("kernel", subject, "unknown", "unknown", unknown=True, remedy=_OPAQUE)


def _briefly(a: str, b: str) -> tuple[str, str]:
    """Two instances of a template may differ only after the point where names are cut."""
    if a != b and brief(a) == brief(b):
        start = _alike(a, b) - 15
        a, b = (f"{name[:40]}...{name[start:]}" for name in (a, b))
    return brief(a), brief(b)


def _name(node: Node | None) -> str | None:
    if isinstance(node, KernelLaunch):
        return node.symbol
    return node.name if node else None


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
