"""The divergence of two runs that part at a step."""

from typing import NamedTuple

from identity.records import replace
from identity.text import some
from identity.trace.divergence.causes import by_operation, by_step, knowledge
from identity.trace.divergence.causes.reasons import Runs, Why
from identity.trace.divergence.dataflow import Finding, Search
from identity.trace.divergence.flow import Flow
from identity.trace.divergence.result import Cause, Divergence, where
from identity.trace.divergence.steps import Pair, Parting
from identity.trace.model import End, Kind, Operation, Source, label

_REMEDIES = {
    Cause.KERNEL: "Use the same libraries and GPU model, and identity run --pin for what is tuned.",
    Cause.SETTING: "Give it the same value in both runs.",
    Cause.INPUT: "Give both runs the same data, in the same order, and the same checkpoint.",
    Cause.RANDOM: "Seed each generator, and give any extra draws a generator of their own.",
    Cause.PROGRAM: "Compare the runs' code and arguments there.",
    Cause.UNSEEN_WRITE: "Look for an extension, a NumPy view or another thread that writes there.",
}
_PIN = "Give one run's report to identity run --pin, which makes its tuning choices again."


class _Found(NamedTuple):
    step: int
    operation: Operation | None
    why: Why


def divergence(parting: Parting, runs: Runs) -> tuple[Divergence, bool]:
    """The divergence, and whether it came through a collective."""
    found = _Found(parting.steps[0].number, None, by_step.why(parting, runs))
    found = _with_operations(found, parting, runs)
    if found.why.cause == Cause.RANDOM and parting.generators:
        found = _where_the_state_parted(found, parting, runs)
    step, operation, why = found
    why = _with_tuning(why, operation, runs)
    kinds = {key.kind for key in parting.results}
    if parting.steps[0].end == End.OPTIMIZER and kinds and kinds <= {Kind.OUTPUT, Kind.NOTE}:
        why = why.adding("This step's gradients and weights agree.")
    answer = Divergence(
        step,
        tensors=tuple(dict.fromkeys(map(label, parting.keys))) or None,
        cause=why.cause,
        explanation=tuple(why.sentences),
        remedy=why.remedy or (why.cause and _REMEDIES[why.cause]),
    )
    if operation:
        module, _, file, line, _ = operation.place
        answer = replace(answer, operation=operation.name, where=where(operation))
        answer = replace(answer, module=module, file=file, line=line)
    return answer, found.why is by_operation.FROM_A_COLLECTIVE


def _with_tuning(why: Why, operation: Operation | None, runs: Runs) -> Why:
    tuned = some(list(dict.fromkeys(knowledge.tunings(runs.differences, operation))), 3)
    if not tuned or why is by_operation.FROM_A_COLLECTIVE:
        return why
    if why.cause == Cause.KERNEL:
        return why._replace(remedy=_PIN)
    if why.cause == Cause.PROGRAM and operation:  # Other templates and fusions are other launches.
        return Why(Cause.KERNEL, [*why.sentences, f"By the reports, {tuned} differs."], _PIN)
    return why._replace(remedy=f"{_PIN} {why.remedy}") if why.cause is None else why


def _is_traced(pair: Pair) -> bool:
    return all(step.operations is not None for step in pair)


def _with_operations(found: _Found, parting: Parting, runs: Runs) -> _Found:
    if not _is_traced(parting.steps):
        return found
    pairs = [pair for pair in (parting.before, parting.steps) if pair and _is_traced(pair)]
    first, second = (Flow(steps) for steps in zip(*pairs, strict=True))
    if not (root := Search(first, second, parting.unequal).root(map(label, parting.results))):
        return found
    sides = list(zip((first, second), root.at, strict=True))
    a, b = (None if at is None else flow.operations[at] for flow, at in sides)
    step = next(flow.steps[at] for flow, at in sides if at is not None)
    if root.finding == Finding.OUTSIDE:  # A batch that is loaded ahead belongs to its own step.
        step = found.step
    named = (each for each in (a, b, *root.suspects) if each and each.source != Source.STEP)
    return _Found(step, next(named, None), by_operation.why(root, a, b, found.why, runs))


def _where_the_state_parted(found: _Found, parting: Parting, runs: Runs) -> _Found:
    first = min(parting.generators.values(), key=lambda pair: pair[0].number)
    step, operation, why = found
    extra = _extra_draw(first) if _is_traced(first) else None
    if extra:
        why = why.adding(f"Only {runs.names[extra[0]]} draws with {where(extra[1])}.")
    if first[0].number >= step:
        return _Found(step, operation, why)
    why = why.adding(f"The results follow at step {step}.")
    return _Found(first[0].number, extra[1] if extra else operation, why)


def _extra_draw(pair: Pair) -> tuple[int, Operation] | None:
    """Which run draws more often, and its first draw that the other lacks."""
    draws = [[each for each in step.operations or () if each.random is not None] for step in pair]
    if len(draws[0]) == len(draws[1]):
        return None
    side = int(len(draws[1]) > len(draws[0]))
    more, fewer = draws[side], draws[1 - side]
    unlike = (x for x, y in zip(more, fewer, strict=False) if _kind(x) != _kind(y))
    return side, next(unlike, more[len(fewer)])


def _kind(draw: Operation) -> object:
    return draw.name, draw.place.module, by_operation.forms(draw)
