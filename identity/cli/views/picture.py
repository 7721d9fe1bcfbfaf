"""The geometry of a launch set's picture: a mark for each node, in rows that read like text."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from identity.audit.comparison.alignment import Status, Step
from identity.graph.launches import KernelLaunch, LaunchSet, Node, brief
from identity.text import count

COLUMNS, PITCH, MARK = 48, 20, 14
_MAX_LANES = 6
_COLOURS = 8  # The commonest kernels have a colour each, and the rest share grey.


class Mark(NamedTuple):
    x: int
    y: int
    style: str
    round: bool  # anything but a kernel
    title: str


class Picture(NamedTuple):
    title: str
    caption: str
    height: int
    marks: list[Mark]
    edges: list[tuple[int, int, int, int]]
    legend: list[tuple[str, str]]  # style and meaning


def of_launches(title: str, launches: LaunchSet) -> Picture:
    """Branches that can run side by side are in lanes of their own."""
    nodes, lanes, tips = launches.nodes, list[int](), list[int]()
    parents = [[at - n for n in node.after if 0 < n <= at] for at, node in enumerate(nodes)]
    for at in range(len(nodes)):
        ended = [lane for lane, tip in enumerate(tips) if tip in parents[at]]
        lanes.append(ended[0] if ended else tips.index(-1) if -1 in tips else len(tips))
        tips = [-1 if lane in ended else tip for lane, tip in enumerate(tips)]
        tips[lanes[at] : lanes[at] + 1] = [at]
    depth = min(max(lanes, default=0) + 1, _MAX_LANES)
    places = [_place(at, lane % depth, depth) for at, lane in enumerate(lanes)]

    common = Counter(node.name for node in nodes).most_common()
    styles = {name: f"k{rank}" for rank, (name, _) in enumerate(common[:_COLOURS])}
    legend = [(styles[name], f"{n} x {brief(name)}") for name, n in common[:_COLOURS]]
    if rest := common[_COLOURS:]:
        legend.append(("same", count(sum(n for _, n in rest), "other node")))
    marks = [
        _mark(place, node, styles.get(node.name, "same"), f"{at}: ")
        for at, (place, node) in enumerate(zip(places, nodes, strict=True))
    ]
    edges = [
        (*places[parent], *places[at])
        for at in range(len(nodes))
        for parent in parents[at]
        if parent // COLUMNS == at // COLUMNS
    ]
    caption = f"{count(len(nodes), 'node')} in the order of capture; lines are dependencies."
    return Picture(title, caption, _height(len(nodes), depth), marks, edges, legend)


def of_steps(title: str, steps: Sequence[Step], before: str, after: str) -> Picture:
    marks = [
        _mark(_place(at, side, 2), node, step.status, _note(step))
        for at, step in enumerate(steps)
        for side, node in enumerate(step[:2])
        if node
    ]
    totals = Counter(step.status for step in steps)
    legend = [(status.value, f"{totals[status]} {_MEANINGS[status]}") for status in totals]
    caption = f"In each row, {before} is above and {after} below."
    return Picture(title, caption, _height(len(steps), 2), marks, [], legend)


_MEANINGS = {status: status.value for status in Status} | {
    Status.UNKNOWN: "launched alike, code unknown",
    Status.CHANGED: "launched differently",
    Status.REPLACED: "replaced by another kernel",
}


def _note(step: Step) -> str:
    fields = ", ".join(dict.fromkeys(detail.path[0] for detail in step.details))
    return f"{step.status} {fields}".strip() + ": "


def _place(at: int, lane: int, depth: int) -> tuple[int, int]:
    row, column = divmod(at, COLUMNS)
    return column * PITCH + PITCH // 2, row * _row_height(depth) + lane * (MARK + 3) + PITCH // 2


def _row_height(depth: int) -> int:
    return depth * (MARK + 3) + 10


def _height(length: int, depth: int) -> int:
    return -(-length // COLUMNS) * _row_height(depth)


def _mark(place: tuple[int, int], node: Node, style: str, note: str) -> Mark:
    shape = f"\ngrid {node.grid}, block {node.block}" if isinstance(node, KernelLaunch) else ""
    return Mark(*place, style, not shape, note + brief(node.name, 200) + shape)
