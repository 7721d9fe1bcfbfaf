"""Two runs' outcome, from that of each of their processes: for a job, the rank where it began."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from identity.records import replace
from identity.text import count, some
from identity.trace.divergence.causes import answer
from identity.trace.divergence.causes.knowledge import Difference
from identity.trace.divergence.causes.reasons import Runs
from identity.trace.divergence.flow import repeats
from identity.trace.divergence.result import Cause, Divergence, Outcome, brief, where
from identity.trace.divergence.steps import Comparison, Parting
from identity.trace.model import End, Kind, Source, Step, label, process_label


class Trace(Protocol):
    # These are known once its steps have been read.
    is_finished: bool  # whether its process ended by itself
    fault: str | None  # why it ends before its process did
    is_spoilt: bool  # whether that fault touches all its steps

    def steps(self) -> Iterator[Step]: ...


_NO_RESULT = "The traces have no result in common."

Run = Mapping[int | str, Trace]  # by rank, or else by role


class _Process(NamedTuple):
    name: int | str
    outcome: Outcome
    # The lowest is where a difference began. It has the step, whether it came through a collective,
    # and how early in the step it showed.
    order: tuple[int, bool, int] | None


def compare(
    first: Run, second: Run, names: tuple[str, str], differences: Sequence[Difference] = ()
) -> Outcome:
    if len(first) == len(second) == 1:  # One may be a rank, or a script of another name.
        second = dict(zip(first, second.values(), strict=True))
    for run, name in zip((first, second), names, strict=True):
        if not run:
            text = f"The trace of {name} is empty: it called no module, or a later run replaced it."
            return Outcome(False, 0, None, text)
    found = [
        _of_process(name, trace, second[name], names, differences)
        for name, trace in first.items()
        if name in second
    ]
    alone = sorted(map(process_label, first.keys() ^ second.keys()))
    if parted := [process for process in found if process.order]:
        outcome = _origin(parted, len(found))
    elif not found or any(isinstance(name, int) for name in first.keys() ^ second.keys()):
        outcome = Outcome(False, 0, None, "The runs do not have traces of the same processes.")
    else:
        # A launcher or a helper may have a trace with no result in it.
        outcomes = [
            p.outcome for p in found if p.outcome.summary != _NO_RESULT or isinstance(p.name, int)
        ]
        outcome = min(outcomes or [found[0].outcome], key=lambda each: (each.is_same, each.agreed))
        if outcome.is_same and (ranks := sum(isinstance(p.name, int) for p in found)) > 1:
            outcome = outcome._replace(summary=f"On {ranks} ranks: {outcome.summary}")
    notes = [note for process in found for note in process.outcome.notes]
    notes += [f"Only one run has a trace of {some(alone)}."] if alone else []
    listed = [line for process in found for line in process.outcome.nondeterministic]
    return outcome._replace(notes=_distinct(notes), nondeterministic=_distinct(listed))


def _origin(parted: Sequence[_Process], processes: int) -> Outcome:
    order = min(process.order for process in parted if process.order)
    origins = [process for process in parted if process.order == order]
    outcome, divergence = origins[0].outcome, origins[0].outcome.divergence
    assert divergence
    if processes == 1:
        return outcome
    name, others = origins[0].name, [process_label(p.name) for p in parted if p.order != order]
    sentences = [f"It reaches {some(others)} only later."] if others else []
    if len(origins) == 1:
        divergence = replace(divergence, rank=name if isinstance(name, int) else None)
        summary = f"{outcome.summary.removesuffix('.')}, on {process_label(name)}."
    else:
        sentences.insert(
            0, f"It shows on {some([process_label(p.name) for p in origins])} at once."
        )
        summary = outcome.summary
    if order[1] and len(origins) == processes:
        explanation = ("Every rank's inputs to it are the same: it is nondeterministic.",)
        remedy = "Fix the order of its sums, as with NCCL_ALGO and NCCL_PROTO."
        divergence = replace(
            divergence, cause=Cause.NONDETERMINISTIC, explanation=explanation, remedy=remedy
        )
    divergence = replace(divergence, explanation=(*divergence.explanation, *sentences))
    return outcome._replace(divergence=divergence, summary=summary)


def _of_process(
    name: int | str, a: Trace, b: Trace, names: tuple[str, str], differences: Sequence[Difference]
) -> _Process:
    comparison = Comparison(a.steps(), b.steps())
    outcome = Outcome(False, comparison.agreed, None, "", (), _notes(comparison), comparison.spread)
    for trace, run in zip((a, b), names, strict=True):
        if trace.fault and (trace.is_spoilt or not comparison.parting):
            summary = f"The trace of {run} ends early, and cannot be compared: {trace.fault}."
            return _Process(name, outcome._replace(summary=summary), None)
    if parting := comparison.parting:
        divergence, is_received = answer.divergence(parting, Runs(names, differences))
        at = f"at step {divergence.step}"
        if parting.steps[0].end == End.EXIT and divergence.step == comparison.agreed > 0:
            at = f"after their last step, in what would be step {divergence.step}"
        outcome = outcome._replace(
            divergence=divergence,
            summary=f"The runs part {at}.",
            nondeterministic=nondeterministic(*([step] for step in parting.steps)),
            notes=[*outcome.notes, *_unseen_launches(parting.steps)],
        )
        stage = 0 if divergence.operation else _stage(parting)
        return _Process(name, outcome, (divergence.step or 0, is_received, stage))
    agreed, ends = comparison.agreed, [step and step.end for step in comparison.left]
    steps = count(agreed, "step")
    # A run that was cut off may not yet have shown what ends its steps.
    is_over = [end == End.EXIT for end in ends]
    if None not in ends and (any(is_over) or all(_has_ended(each) for each in (a, b))):
        text = "Different things end their steps."
        if any(is_over):
            text = f"{names[is_over[1]]} ends after {steps}, and {names[is_over[0]]} goes on."
        divergence = Divergence(agreed, cause=Cause.PROGRAM, explanation=(text,))
        outcome = outcome._replace(
            divergence=divergence, summary=f"The runs part at step {agreed}."
        )
        return _Process(name, outcome, (agreed, False, len(Kind)))
    if not comparison.has_compared:
        return _Process(name, outcome._replace(summary=_NO_RESULT), None)
    if not (a.is_finished and b.is_finished):
        summary = f"The {steps} that both traces have {'agrees' if agreed == 1 else 'agree'}."
        summary += " A run was killed or still runs, so any later ones are not compared."
    elif agreed > 1:
        summary = f"All {steps} agree."
    else:
        summary = (
            "The 1 step agrees." if agreed else "The runs have no step, but their tensors agree."
        )
    return _Process(name, outcome._replace(is_same=True, summary=summary), None)


def _has_ended(trace: Trace) -> bool:
    return any(step.end == End.EXIT for step in trace.steps())


def _stage(parting: Parting) -> int:
    """Gradients that ranks share, and then their parameters, come after each rank's own work."""
    return min((list(Kind).index(key.kind) for key in parting.keys), default=0)


def nondeterministic(first: Iterable[Step], second: Iterable[Step] = ()) -> list[str]:
    """The operations that did not repeat themselves.

    One that gives the same series of outputs in both runs is left out, since it only has a state.
    """
    sides = [
        {
            each.signature: where(each)
            for step in steps
            for each in step.operations or ()
            if repeats(each) is False
        }
        for steps in (first, second)
    ]
    both = sides[0].keys() & sides[1].keys()
    return _distinct(line for side in sides for key, line in side.items() if key not in both)


def _unseen_launches(steps: Iterable[Step]) -> list[str]:
    operations = (each for step in steps for each in step.operations or ())
    names = _distinct(brief(each.name) for each in operations if each.source == Source.UNSEEN)
    return [f"What these kernels read and wrote was not seen: {some(names, 3)}."] if names else []


def _notes(comparison: Comparison) -> list[str]:
    notes = list(comparison.gaps)
    if idle := _distinct(map(label, comparison.idle)):
        notes.append(f"These differ, but changed no result: {some(idle)}.")
    if comparison.generators and not comparison.parting:
        names = " and of ".join(comparison.generators)
        notes.append(f"The random state of {names} differs, but changed no result.")
    return notes


def _distinct(lines: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(lines))
