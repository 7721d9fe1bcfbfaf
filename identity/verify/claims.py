"""Whether the outputs of some runs bear a claim out. No I/O."""

import os
import traceback
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from identity.policies.ledger.entries import Bound, Outcome
from identity.verify.probes import HostArray

REPEATS = 16
# The bytes that outputs are filled with, in turn: NaN in every float type, then a finite number.
# An element that the code leaves alone cannot be right, or the same, under both.
POISONS = (0xFF, 0x5A)

_LONGEST_EVIDENCE = 400

Outputs = Sequence[HostArray]


class Judgement(NamedTuple):
    outcome: Outcome
    evidence: str


def bit_stable(runs: Iterable[Outputs]) -> Judgement:
    first, count = None, 0
    for count, outputs in enumerate(runs, 1):
        first = first or outputs
        if difference := differing(first, outputs):
            return Judgement(Outcome.FAIL, f"runs 1 and {count} differ: {difference}")
    return Judgement(Outcome.PASS, f"{count} runs gave the same {_size(first or ())} values")


def replay_matches(eager: Outputs, replayed: Outputs) -> Judgement:
    if difference := differing(eager, replayed):
        return Judgement(Outcome.FAIL, f"eager and replay differ on new inputs: {difference}")
    return Judgement(Outcome.PASS, f"a replay on new inputs gave the same {_size(eager)} values")


def within_bound(runs: Iterable[Outputs], expected: Outputs, bound: Bound) -> Judgement:
    stated, largest = f"rtol {bound.rtol:g}, atol {bound.atol:g}", 0.0
    for outputs in runs:
        if (shapes := _shapes(outputs)) != _shapes(expected):
            evidence = f"the outputs have shapes {shapes}, and the reference's {_shapes(expected)}"
            return Judgement(Outcome.FAIL, evidence)
        for number, (output, reference) in enumerate(zip(outputs, expected, strict=True)):
            got, want = output.values, reference.values
            error, allowed = _errors(got, want, bound)
            if (outside := (error > allowed) | np.isinf(error)).any():
                worst = place_of_largest(np.where(outside, error, -1))
                return Judgement(
                    Outcome.FAIL,
                    f"output {number} has {outside.sum()} of {got.size} values outside {stated}; "
                    f"at {list(worst)} it is {shown(output, worst)}, the reference {want[worst]}",
                )
            largest = max(largest, error.max(initial=0))
    evidence = f"{_size(expected)} values within {stated}; largest error {largest:.3g}"
    return Judgement(Outcome.PASS, evidence)


def differing(first: Outputs, second: Outputs) -> str | None:
    """Where two runs' outputs differ, by even a bit."""
    kinds = [[(array.dtype, array.stored.shape) for array in run] for run in (first, second)]
    if kinds[0] != kinds[1]:
        return f"the outputs were {kinds[0]}, then {kinds[1]}"
    for number, (a, b) in enumerate(zip(first, second, strict=True)):
        if (unequal := a.bits != b.bits).any():
            at = place_of_largest(unequal)
            return (
                f"{unequal.sum()} of {unequal.size} values of output {number}; "
                f"at {list(at)}, {shown(a, at)} and {shown(b, at)}"
            )
    return None


def described(error: Exception) -> str:
    """Short, and without the traceback's folders, since it goes into git."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return f"{type(error).__name__} at {place}: {' '.join(str(error).split())}"[:_LONGEST_EVIDENCE]


def _errors(got: NDArray[Any], want: NDArray[Any], bound: Bound) -> tuple[NDArray[Any], Any]:
    """Each element's error, and the most it may be. Integers, NaN and infinity must be matched."""
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    with np.errstate(all="ignore"):
        error = np.abs(got.astype(np.float64) - want)
        allowed = np.where(np.isfinite(want), bound.atol + bound.rtol * np.abs(want * 1.0), 0)
    if got.dtype.kind != "f":
        # Unequal integers count as an error of at least 1, since float64 cannot tell big ones
        # apart.
        error, allowed = np.maximum(error, 1), np.zeros(())
    return np.where(same, 0, np.where(np.isnan(error), np.inf, error)), allowed


def place_of_largest(scores: NDArray[Any]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(scores.argmax(), scores.shape)))


def shown(array: HostArray, at: tuple[int, ...]) -> str:
    raw = array.stored[at].tobytes()
    poisoned = any(raw == bytes([poison]) * len(raw) for poison in POISONS)
    return f"{array.values[at]} (the poison: never written?)" if poisoned else f"{array.values[at]}"


def _shapes(outputs: Outputs) -> list[tuple[int, ...]]:
    return [array.stored.shape for array in outputs]


def _size(outputs: Outputs) -> int:
    return sum(array.stored.size for array in outputs)
