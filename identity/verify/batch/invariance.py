"""Whether each row keeps its bits in every batch, and the evidence."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from identity.errors import InputError, PolicyError
from identity.policies.ledger.entries import Outcome
from identity.verify.batch.arrangements import Arrangement, Varied, arrangements, sizes
from identity.verify.batch.batches import Batches
from identity.verify.batch.inference import infer
from identity.verify.batch.layout import Axes, Layout, NoVerdictError, take
from identity.verify.claims import (
    POISONS,
    REPEATS,
    Judgement,
    Outputs,
    described,
    differing,
    place_of_largest,
    shown,
)
from identity.verify.probes import HostArray


def judge(batches: Batches, named: Axes | None, *, sees_shapes: bool) -> Judgement:
    """A kernel does not see shapes, so only a count among its arguments can shrink its batch.

    Raises NoVerdictError if the check could not fail, or the call is wrong.
    """
    try:
        layout, outputs = infer(batches, named)
    except InputError as error:
        raise NoVerdictError(str(error)) from error
    whole, rows = batches.whole, layout.rows
    basis = f"batched arguments: {layout}"
    advice = basis if named else f"{basis} (inferred; if that is wrong, say batched=)"
    if not any(whole[number].stored.size for number in outputs):
        raise NoVerdictError(f"no output has a row for each of the batch's {rows}; {advice}")
    # One more run, under the other poison, shows an element that is never written.
    if unstable := _instability(batches, {}, whole, outputs, rows, repeats=1):
        return unstable
    if all(np.isnan(whole[number].values).all() for number in outputs):
        raise NoVerdictError("every row of the outputs is NaN, which hides any difference")
    resizable, raised = sees_shapes or bool(layout.counts), None
    for arrangement in arrangements(rows, resizable=resizable):
        size = len(arrangement.sources)
        replaced = batches.arranged(layout, arrangement.sources)
        try:
            result = batches.run(replaced)
        except PolicyError:
            raise
        except Exception as error:
            # We go on, since a difference says more: batch norm rejects one row, and mixes two.
            raised = raised or f"a batch of {size} of the {rows} rows raised {described(error)}"
            continue
        if difference := _difference(whole, result, outputs, rows, arrangement):
            return (
                _instability(batches, {}, whole, outputs, rows)
                or _instability(batches, replaced, result, outputs, size)
                or Judgement(Outcome.FAIL, f"{difference}; {advice}")
            )
    if raised:
        return Judgement(Outcome.FAIL, f"{raised}; {advice}")
    return Judgement(Outcome.PASS, f"{_coverage(layout, outputs, len(whole), resizable)}; {basis}")


def _instability(
    batches: Batches,
    replaced: Mapping[int, Any],
    first: Outputs,
    compared: Iterable[int],
    size: int,
    repeats: int = REPEATS,
) -> Judgement | None:
    """A failure if the same batch gives other bits, for then no difference is the batch's doing."""

    def rows_of(outputs: Outputs) -> Outputs:
        # An output without rows may be unstable, as a loss from atomicAdd is, and do no harm.
        nothing = HostArray.zeros((0,), "bool")
        return [output if n in compared else nothing for n, output in enumerate(outputs)]

    for repeat in range(1, repeats + 1):
        again = batches.run(replaced, POISONS[repeat % 2])
        if difference := differing(rows_of(first), rows_of(again)):
            evidence = f"not bit-stable: two runs of the same batch of {size} differ: {difference}"
            return Judgement(Outcome.FAIL, evidence)
    return None


def _difference(
    whole: Outputs, result: Outputs, outputs: Axes, rows: int, arrangement: Arrangement
) -> str | None:
    varied, sources = arrangement
    size, places = len(sources), np.flatnonzero(sources < rows)
    if len(result) != len(whole):
        return f"the batch of {rows} gives {len(whole)} outputs, and one of {size} {len(result)}"
    for number, axis in outputs.items():
        before, after = whole[number], result[number]
        span = before.stored.shape[axis] // rows
        if (got := _rows_in(after, before, axis, span, arrangement, rows)) is None:
            return (
                f"row {sources[places[0]]} depends on {varied}: output {number} is "
                f"{before.dtype} {before.stored.shape} in the batch of {rows}, "
                f"and {after.dtype} {after.stored.shape} in a batch of {size}"
            )
        want = take(before, axis, rows, sources[places])
        if (unequal := want.bits != got.bits).any():
            at = place_of_largest(unequal)
            place = places[at[axis] // span]
            row, index = sources[place], list(at)
            index[axis] = int(row * span + at[axis] % span)
            where = "in" if place == row else f"as row {place} of"
            company = " with other rows" if varied is Varied.NEIGHBOURS else ""
            return (
                f"row {row} depends on {varied}: output {number} at {index} is {shown(want, at)} "
                f"in the batch of {rows}, and {shown(got, at)} {where} a batch of {size}{company} "
                f"({unequal.sum()} of {unequal.size} values differ)"
            )
    return None


def _rows_in(
    after: HostArray, before: HostArray, axis: int, span: int, arrangement: Arrangement, rows: int
) -> HostArray | None:
    """The rows of an output that are not foreign; None if they have another shape or dtype."""
    size, places = len(arrangement.sources), np.flatnonzero(arrangement.sources < rows)
    if after.dtype != before.dtype:
        return None
    if after.stored.shape == before.stored.shape:  # Code may pad its result to a fixed size.
        return take(after, axis, rows, places)
    shape = list(before.stored.shape)
    shape[axis] = size * span
    # Code that calls squeeze() loses the dimension of a batch of one.
    if [n for n in after.stored.shape if n != 1] != [n for n in shape if n != 1]:
        return None
    return take(HostArray(after.dtype, after.stored.reshape(shape)), axis, size, places)


def _coverage(layout: Layout, outputs: Axes, total: int, resizable: bool) -> str:
    rows = layout.rows
    text = f"{rows} rows kept their bits in other positions"
    if resizable:
        text += (
            f", among other rows and in batches of {len(sizes(rows)) + 1} sizes from 1 to {rows}"
        )
    else:
        text += " and among other rows; the size was not varied, as no argument counts the rows"
    if left_out := [str(number) for number in range(total) if number not in outputs]:
        text += f"; outputs without rows, not compared: {', '.join(left_out)}"
    return text
