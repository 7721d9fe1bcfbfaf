"""Two launch sets side by side: which launch became which."""

import enum
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from identity.audit.comparison.changes import Change, spell
from identity.audit.packing import split
from identity.graph.launches import Child, KernelLaunch, LaunchSet, Node, Other, brief
from identity.records import Difference, diff, replace
from identity.text import count

_PAIR, _REMOVE, _ADD = range(3)
# With these costs, one replacement is cheaper than two gaps, but two replacements are not.
_GAP, _REPLACEMENT = 2, 3
# The table takes a byte a cell. Longer stretches that differ are paired by position.
_MAX_CELLS = 10_000**2

_IDENTIFY = (
    "The driver does not say which code a kernel is. To have that recorded, start the job with "
    "`identity run`, or call identity.install() before it loads any kernel."
)
_OPAQUE = "The driver does not show what such a node does; compare what it runs yourself."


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
    a, b = flat(before.comparable_with(after)), flat(after.comparable_with(before))
    numbers: dict[str | None, int] = {}
    x, y = ([numbers.setdefault(_name(node), len(numbers)) for node in side] for side in (a, b))
    head = _alike(x, y)
    tail = _alike(x[head:][::-1], y[head:][::-1])
    middle = _fewest_edits(x[head : len(x) - tail], y[head : len(y) - tail])
    ours, theirs = iter(a), iter(b)
    return [
        _step(None if move == _ADD else next(ours), None if move == _REMOVE else next(theirs))
        for move in (*[_PAIR] * head, *middle, *[_PAIR] * tail)
    ]


def _alike(a: Sequence[object], b: Sequence[object]) -> int:
    """How far the two begin alike."""
    return sum(takewhile(bool, map(eq, a, b)))


def _fewest_edits(x: list[int], y: list[int]) -> Iterator[int]:
    """The moves that make `y` of `x`.

    difflib takes the longest match first, and so pairs a layer with another one far away.
    """
    left, right = len(x), len(y)
    is_worth_it = left * right <= _MAX_CELLS and not set(x).isdisjoint(y)
    moves = _best_moves(x, y) if is_worth_it else None
    while left and right:
        yield (move := _PAIR if moves is None else int(moves[left - 1, right - 1]))
        if move != _ADD:
            left -= 1
        if move != _REMOVE:
            right -= 1
    yield from [_REMOVE] * left + [_ADD] * right


def _best_moves(x: list[int], y: list[int]) -> NDArray[np.int8]:
    """At [i, j], how best to begin with the last i + 1 of `x` and the last j + 1 of `y`."""
    moves, backwards = np.empty((len(x), len(y)), np.int8), np.array(y[::-1])
    costs = gaps = np.arange(len(y) + 1) * _GAP
    for row, name in enumerate(reversed(x)):
        paired, removed = costs[:-1] + np.where(backwards == name, 0, _REPLACEMENT), costs + _GAP
        costs = np.concatenate([removed[:1], np.minimum(paired, removed[1:])])
        # A cell can also be reached from one to its left, by adding any number of nodes.
        costs = np.minimum.accumulate(costs - gaps) + gaps
        moves[row] = np.select(
            [costs[1:] == paired, costs[1:] == removed[1:]], [_PAIR, _REMOVE], _ADD
        )
    return moves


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
    # Replaced kernels come first, since renumbered memory and dependencies follow from them.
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
    # Nearly all nodes are equal, which their parts show ten times as quickly as a `diff`.
    is_known = isinstance(a, KernelLaunch) and a.code and getattr(a.code, "sha256", True)
    if is_known and [part.digest for part in split(a)] == [part.digest for part in split(b)]:
        return Step(a, b, Status.SAME)
    found = [difference for difference in diff(a, b) if difference.matters]
    if details := tuple(d for d in found if not d.unknown):
        return Step(a, b, Status.CHANGED, details)
    hidden = found or (isinstance(a, Other) and a.opaque)
    return Step(a, b, Status.UNKNOWN if hidden else Status.SAME)
