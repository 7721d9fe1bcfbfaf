"""Which arguments and outputs are batched, found by experiment.

Shapes cannot tell a square weight from a second batched input, and cutting a weight short can
crash a context. So the experiments on arguments change values, and keep every array whole.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from identity.errors import PolicyError
from identity.verify.batch.arrangements import among_foreign, halves
from identity.verify.batch.batches import Batches
from identity.verify.batch.layout import (
    Axes,
    Layout,
    NoVerdictError,
    Rows,
    is_input,
    is_whole,
    take,
    validate,
)
from identity.verify.claims import POISONS, Outputs
from identity.verify.probes import DTYPES, HostArray, Use

# A weight moves all rows alike. A batched input that leaks, as through a mean, moves the other
# rows by less than this share of what it moves its own. Few rows can meet that by chance.
_LEAK, _ROWS_TO_TELL_A_LEAK = 0.25, 8
# Rounding, even in bfloat16, stays below this share of an array's largest value.
_ROUNDING = 0.05

# The outputs of runs in which only some rows kept their inputs, each with those rows.
Experiment = list[tuple[Rows, Outputs]]


def infer(batches: Batches, named: Axes | None) -> tuple[Layout, Axes]:
    """The layout of the arguments, and the batch dimension of each output that has one.

    Raises NoVerdictError if there is no batch to vary.
    """
    layout = validate(named, batches.arguments) if named else _first_input(batches)
    rows = layout.rows
    if rows < 2:
        raise NoVerdictError(f"a batch of {rows} cannot be varied; give the probes 2 or more rows")
    whole = batches.whole
    located = _located(whole, _experiment(batches, layout), rows)
    # An output that mixes the rows cannot be located, and it is the one that must be compared.
    likely = _by_shape(whole, batches.arguments[min(layout.axes)].stored.size, rows) | located
    if not named:
        layout = _with_inputs(batches, layout, located or likely)
    if not batches.differ(batches.foreign(layout)):
        raise NoVerdictError("all rows of the batch are the same; draw them from probe.rng")
    layout = _with_outputs(batches, layout, likely)
    if not named:
        layout = layout._replace(counts=_counts(batches, layout, likely))
    declared = {n: layout.axes[at] for n, at in enumerate(batches.declared) if at in layout.axes}
    return layout, declared | _returned(batches, layout, located, likely)


def _first_input(batches: Batches) -> Layout:
    for position, argument in enumerate(batches.arguments):
        if is_input(argument) and argument.stored.ndim:
            return Layout(len(argument.stored), {position: 0})
    raise NoVerdictError("no input is an array with rows; make one with probe.normal or input")


def _experiment(batches: Batches, layout: Layout) -> Experiment:
    rows, runs = layout.rows, []
    constant = not batches.differ(batches.foreign(layout))
    for kept in halves(rows):
        replaced = batches.arranged(layout, among_foreign(rows, kept))
        if constant:
            for at, axis in layout.axes.items():
                replaced[at] = _nudged(replaced[at], axis, rows, kept)
        if (outputs := _attempt(batches, replaced)) is not None:
            runs.append((kept, outputs))
    return runs


def _nudged(array: HostArray, axis: int, rows: int, kept: Rows) -> HostArray:
    """Other values for a constant, such as a norm's weight. An integer may index, so it stays."""
    if array.dtype not in (*DTYPES, "bool"):
        return array
    values = np.moveaxis(array.values, axis, 0)
    moved = ~np.isin(np.arange(len(values)) * rows // len(values), kept)
    values[moved] = ~values[moved] if array.dtype == "bool" else values[moved] / 2 + 0.25
    return HostArray.rounded(np.moveaxis(values, 0, axis), array.dtype, array.use)


def _attempt(batches: Batches, replaced: Mapping[int, Any]) -> Outputs | None:
    """None if the code rejects these arguments, which a wrong guess may well cause."""
    try:
        outputs = batches.run(replaced)
    except PolicyError:
        raise
    except Exception:
        return None
    return outputs if len(outputs) == len(batches.whole) else None


def _located(whole: Outputs, experiment: Experiment, rows: int) -> dict[int, int]:
    """For each output, the dimension along which only the rows with other inputs changed."""
    found: dict[int, int] = {}
    for number, output in enumerate(whole):
        for axis, length in enumerate(output.stored.shape):
            if length and length % rows == 0:
                in_kept, in_rest = _moved(whole, experiment, number, axis, rows)
                if in_rest and not in_kept:
                    found.setdefault(number, axis)
    return found


def _by_shape(whole: Outputs, elements: int, rows: int) -> dict[int, int]:
    """The outputs that have a dimension as long as the batch, or are its `elements` made flat."""
    shapes = {number: output.stored.shape for number, output in enumerate(whole)}
    flat = {number: 0 for number, shape in shapes.items() if shape == (elements,)}
    return flat | {number: shape.index(rows) for number, shape in shapes.items() if rows in shape}


def _moved(
    whole: Outputs, experiment: Experiment, number: int, axis: int, rows: int
) -> tuple[float, float]:
    """How far an output moved in the rows that kept their inputs, and in the rest."""
    before, in_kept, in_rest = whole[number], 0.0, 0.0
    for kept, outputs in experiment:
        if outputs[number].stored.shape != before.stored.shape:
            return np.inf, np.inf
        distance = np.moveaxis(_distance(before, outputs[number]), axis, 0)
        by_row = distance.reshape(rows, distance.size // rows).sum(1)
        in_kept += float(by_row[kept].sum())
        in_rest += float(np.delete(by_row, kept).sum())
    return in_kept, in_rest


def _with_inputs(batches: Batches, layout: Layout, outputs: Axes) -> Layout:
    """Adds each input with as many rows, unless its rows reach other rows as a weight's do."""
    rows, axes = layout.rows, dict(layout.axes)
    leak = _LEAK if rows >= _ROWS_TO_TELL_A_LEAK else 0
    for at, argument in enumerate(batches.arguments):
        if at in axes or not is_input(argument) or argument.stored.shape[:1] != (rows,):
            continue
        experiment = _experiment(batches, Layout(rows, {at: 0}))
        moves = [_moved(batches.whole, experiment, *output, rows) for output in outputs.items()]
        if all(not in_kept or in_kept < leak * in_rest < np.inf for in_kept, in_rest in moves):
            axes[at] = 0
    return layout._replace(axes=axes)


def _with_outputs(batches: Batches, layout: Layout, outputs: Axes) -> Layout:
    """Adds the arguments from probe.output that have rows, unless the user has named any."""
    pure = {n: at for n, at in enumerate(batches.declared) if not is_input(batches.arguments[at])}
    if any(at in layout.axes for at in pure.values()):
        return layout
    found = {at: outputs[number] for number, at in pure.items() if number in outputs}
    return layout._replace(axes={**layout.axes, **found})


def _counts(batches: Batches, layout: Layout, outputs: Axes) -> tuple[int, ...]:
    """The numbers that tell the code how many rows, or elements of rows, it is to work on."""
    shapes = {
        at: a.stored.shape for at, a in enumerate(batches.arguments) if isinstance(a, HostArray)
    }
    widths = {
        length
        for at, shape in shapes.items()
        for axis, length in enumerate(shape)
        if layout.axes.get(at) != axis
    }
    totals = {
        total
        for at, axis in layout.axes.items()
        for total in itertools.accumulate(shapes[at][axis:], operator.mul)
    }
    counts: dict[int, int] = {}
    for at, number in enumerate(batches.arguments):
        if not is_whole(number) or number not in totals:
            continue
        # In a square, rows * width also halves with the width, and only one of them may shrink.
        if number in widths and number in counts.values():
            continue
        if _limits_the_rows(batches, at, layout.rows, outputs, may_be_width=number in widths):
            counts[at] = number
    return tuple(counts)


def _limits_the_rows(
    batches: Batches, position: int, rows: int, outputs: Axes, *, may_be_width: bool
) -> bool:
    """Whether the later rows go missing from an output when only this number is halved."""
    size = _half(rows)
    limited = _attempt(batches, {position: batches.scaled(position, rows, size)})
    if limited is None:  # The number must agree with a shape, as in x.view(rows, -1).
        return not may_be_width
    head, tail = np.arange(size), np.arange(size, rows)
    for number, axis in outputs.items():
        before, after = batches.whole[number], limited[number]
        if before.stored.shape != after.stored.shape:
            if list(_changed_axes(before, after))[:1] == [axis]:
                return True
            continue
        heads, tails = (
            [take(a, axis, rows, part) for a in (before, after)] for part in (head, tail)
        )
        untouched = take(_unwritten(batches, number), axis, rows, tail).bits
        skipped = (tails[1].bits == untouched).all() and (tails[0].bits != untouched).any()
        if _close(*heads) and (skipped or not _close(*tails)):
            return True
        if skipped and not may_be_width:
            return True
    return False


def _unwritten(batches: Batches, number: int) -> HostArray:
    """What an output holds if the code leaves it alone."""
    if number < len(batches.declared):
        argument: HostArray = batches.arguments[batches.declared[number]]
        if argument.use is Use.INOUT:
            return argument
    poisoned = HostArray.zeros(batches.whole[number].stored.shape, batches.whole[number].dtype)
    poisoned.stored.view(np.uint8).fill(POISONS[0])
    return poisoned


def _returned(batches: Batches, layout: Layout, located: Axes, likely: Axes) -> dict[int, int]:
    """The batch dimension of a returned array is the one that shrinks with the batch."""
    numbers = range(len(batches.declared), len(batches.whole))
    if not numbers:
        return {}
    smaller = _attempt(batches, batches.arranged(layout, np.arange(_half(layout.rows))))
    if smaller is None:
        return {number: likely[number] for number in numbers if number in likely}
    axes = {}
    for number in numbers:
        before = batches.whole[number]
        if number in located:
            axes[number] = located[number]
        elif (axis := next(_changed_axes(before, smaller[number]), None)) is not None:
            if before.stored.shape[axis] % layout.rows:
                raise NoVerdictError(
                    f"output {number} changes with the batch, but its shape "
                    f"{before.stored.shape} does not split into {layout.rows} rows"
                )
            axes[number] = axis
    return axes


def _half(rows: int) -> int:
    """Half keeps the alignment of a number that is really a width. Code may squeeze one row."""
    return 2 if rows == 3 else rows // 2


def _changed_axes(before: HostArray, after: HostArray) -> Iterator[int]:
    shape = after.stored.shape
    return (n for n, length in enumerate(before.stored.shape) if shape[n : n + 1] != (length,))


def _distance(first: HostArray, second: HostArray) -> NDArray[np.float64]:
    a, b = (array.values.astype(np.float64) for array in (first, second))
    with np.errstate(all="ignore"):
        distance = np.abs(a - b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(distance), np.inf, distance))


def _close(first: HostArray, second: HostArray) -> bool:
    values = first.values.astype(np.float64)
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    return bool((_distance(first, second) <= _ROUNDING * largest).all())
