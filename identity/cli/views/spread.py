"""How a difference between two traces spreads, as a grid of steps against layers."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from identity.cli.views import layers
from identity.cli.views.layers import Layer, Path
from identity.text import count, some
from identity.trace.divergence.result import Column, Outcome
from identity.trace.model import Key, Kind, label

_MOST_ROWS = 110  # A model of 80 blocks then has a row for each, with one of them opened.
_VALUES = {Kind.INPUT: 4, Kind.OUTPUT: 4, Kind.NOTE: 12}  # the most rows of each kind
_PANELS = {
    "Local gradients": (Kind.LOCAL_GRADIENT,),
    "Gradients": (Kind.GRADIENT,),
    "Parameters and buffers": (Kind.INITIAL, Kind.PARAMETER, Kind.BUFFER),
}
_MOST_NAMED = 4  # tensors of one state in a tooltip
# These are in pixels: the room that the panels share, a column's limits, and a digit on the axis.
_ROOM, _NARROWEST, _WIDEST, _DIGIT = 700, 7, 26, 7


class State(StrEnum):
    EQUAL = "equal"
    PARTLY = "partly"
    DIFFERS = "differs"
    ABSENT = "absent"


class Cells(NamedTuple):
    """Consecutive steps that are alike. They are one element, which keeps the page small."""

    state: State
    steps: int
    tooltip: str


class Row(NamedTuple):
    title: str
    panels: Sequence[Sequence[Cells]]  # A panel is empty if the row has no tensor of its kinds.
    is_start: bool = False


class Block(NamedTuple):
    title: str
    panels: Sequence[str]
    rows: Sequence[Row]


class Grid(NamedTuple):
    steps: Sequence[int]
    pitch: int  # a column's width in pixels
    ticks: Sequence[int]  # the columns that are numbered
    start: int | None  # the column at which the runs part
    blocks: Sequence[Block]
    remarks: Sequence[str]


def of_outcome(outcome: Outcome) -> Grid | None:
    """None if no tensor was compared."""
    keys = list(dict.fromkeys(key for column in outcome.spread for key in column.differs))
    if not keys:
        return None
    columns, divergence = list(outcome.spread), outcome.divergence
    step, module = (divergence.step, divergence.module) if divergence else (None, None)
    # A generator can part long before the results do, and a run can end while the other goes on.
    if step is not None and all(column.step != step for column in columns):
        columns = sorted([*columns, Column(step, {})], key=lambda column: column.step)
    state = [key for key in keys if key.kind not in _VALUES]
    differing = _first_to_differ(columns, step)
    origin = None if module is None else _origin(module, [*differing, *state] or keys)
    values = _values(keys, columns)
    modules = layers.by_module(state, origin)
    # A difference in the backward pass reaches the layers before it, so if its module is not known,
    # the last layer that differs is the one worth opening.
    reached = set(map(layers.path_of, differing))
    focus = origin or next((path for path in reversed(modules) if path in reached), ())
    shown = layers.grouped(modules, _MOST_ROWS - len(values), focus)
    blocks = [Block("Values", ["Inputs, outputs and notes"], values)]
    blocks.append(_layers(shown, columns, origin))
    steps = [column.step for column in columns]
    pitch = min(max(_ROOM // (len(steps) * len(blocks[1].panels)), _NARROWEST), _WIDEST)
    start = None if step is None else steps.index(step)
    return Grid(
        steps,
        pitch,
        _ticks(steps, pitch, start),
        start,
        [block for block in blocks if block.rows],
        list(_remarks(outcome, steps, shown, origin)),
    )


def _first_to_differ(columns: Sequence[Column], step: int | None) -> list[Key]:
    """The layers' tensors that differ at the first step, from `step` on, at which any do."""
    for column in columns:
        keys = [key for key, differs in column.differs.items() if differs]
        keys = [key for key in keys if key.kind not in _VALUES]
        if keys and step is not None and column.step >= step:
            return keys
    return []


def _origin(module: str, keys: Sequence[Key]) -> Path:
    """A divergence does not name its model, so this takes the first that has most of the path."""
    names = tuple(module.split(".")) if module else ()

    def shared(path: Path) -> int:
        return sum(path[1 : n + 2] == names[: n + 1] for n in range(len(names)))

    return max(map(layers.path_of, keys), key=shared)[0], *names


def _values(keys: Sequence[Key], columns: Sequence[Column]) -> list[Row]:
    rows = []
    for kind, most in _VALUES.items():
        named: dict[Path, list[Key]] = {(_name(key),): [key] for key in keys if key.kind == kind}
        for first, members, _, last in layers.grouped(named, most):
            title = f"{first[0]} and {len(members) - 1} more" if last else first[0]
            rows.append(Row(title, [_cells(members, columns)]))
    return rows


def _layers(shown: Sequence[Layer], columns: Sequence[Column], origin: Path | None) -> Block:
    present = {key.kind for layer in shown for key in layer.keys}
    panels = {name: kinds for name, kinds in _PANELS.items() if present.intersection(kinds)}
    panels = panels or {"": ()}  # The module where it starts needs a place for its mark.
    owners = {layer.path[0] for layer in shown}
    is_one_model = len(owners) == 1
    rows = []
    for layer in shown:
        keys = [[key for key in layer.keys if key.kind in kinds] for kinds in panels.values()]
        cells = [_cells(each, columns) if each else [] for each in keys]
        rows.append(Row(_title(layer, is_one_model), cells, layer.path == origin))
    return Block(f"Layers of {min(owners)}" if is_one_model else "Layers", list(panels), rows)


def _title(layer: Layer, is_one_model: bool) -> str:
    owner, *names = layer.path
    if not names:
        return (
            f"{owner} … {layer.last}" if layer.last else owner + (".*" if layer.is_subtree else "")
        )
    if layer.last:
        names[-1] = f"[{names[-1]} … {layer.last}]"
    title = ".".join([*names, "*"] if layer.is_subtree else names)
    return title if is_one_model else f"{owner}: {title}"


def _cells(keys: Sequence[Key], columns: Sequence[Column]) -> list[Cells]:
    def likeness(numbered: tuple[int, Column]) -> tuple[int, list[bool | None]]:
        at, column = numbered
        # The first number changes where steps are left out, so no tooltip's range spans a gap.
        return column.step - at, [column.differs.get(key) for key in keys]

    found = []
    for _, group in groupby(enumerate(columns), likeness):
        alike = [column for _, column in group]
        first, last = alike[0].step, alike[-1].step
        when = f"Step {first}" if first == last else f"Steps {first} to {last}"
        differs = alike[0].differs
        tooltip = "\n".join([when, *_described(keys, differs)])
        found.append(Cells(_state(keys, differs), len(alike), tooltip))
    return found


def _state(keys: Sequence[Key], differs: Mapping[Key, bool]) -> State:
    seen = {differs[key] for key in keys if key in differs}
    if True in seen:
        return State.PARTLY if False in seen else State.DIFFERS
    return State.EQUAL if seen else State.ABSENT


def _described(keys: Sequence[Key], differs: Mapping[Key, bool]) -> Iterator[str]:
    # An initial value is taken only once, so its absence at other steps is not worth a mention.
    keys = [key for key in keys if key.kind != Kind.INITIAL or key in differs] or keys
    for value, word in (True, "different"), (False, "equal"), (None, "not compared"):
        if names := [_name(key) for key in keys if differs.get(key) is value]:
            yield f"{len(names)} {word}: {some(names, _MOST_NAMED)}"


def _name(key: Key) -> str:
    return f"{key.kind} {key.name}" if key.kind in (Kind.INITIAL, Kind.NOTE) else label(key)


def _ticks(steps: Sequence[int], pitch: int, start: int | None) -> list[int]:
    """The start, the steps after gaps and round numbers, as far as their labels have room."""
    apart = (len(str(steps[-1])) + 1) * _DIGIT / pitch
    every = next((n for n in (1, 2, 5, 10) if n >= apart), 20)
    resumed = [at for at, step in enumerate(steps) if at == 0 or step != steps[at - 1] + 1]
    ticks = [] if start is None else [start]
    for at in [*resumed, *(at for at, step in enumerate(steps) if step % every == 0)]:
        if all(abs(at - other) >= apart for other in ticks):
            ticks.append(at)
    return sorted(ticks)


def _remarks(
    outcome: Outcome, steps: Sequence[int], shown: Sequence[Layer], origin: Path | None
) -> Iterator[str]:
    if outcome.divergence and not origin:
        yield "No layer is marked, because the traces name no module where it starts."
    if any(layer.path == origin and not layer.keys for layer in shown):
        yield (
            "The marked module has no tensor of its own in the traces, so its row is empty, and "
            "its place among its siblings may not be the model's."
        )
    if any(layer.is_subtree for layer in shown):
        yield "A row that ends in .* has all the layers in that module."
    if missing := steps[-1] - steps[0] + 1 - len(steps):
        yield f"The grid leaves out {count(missing, 'step')} between its first and its last."
