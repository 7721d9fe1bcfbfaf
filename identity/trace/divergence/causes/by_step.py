"""What two runs' steps alone say of the cause."""

from identity.text import some
from identity.trace.divergence.causes import knowledge
from identity.trace.divergence.causes.reasons import Runs, Why
from identity.trace.divergence.result import Cause
from identity.trace.divergence.steps import Parting
from identity.trace.model import Kind, label


def why(parting: Parting, runs: Runs) -> Why:
    if not parting.keys:
        return Why(Cause.PROGRAM, ["The runs have no model in common."])
    if parting.keys[0].kind in (Kind.INITIAL, Kind.INPUT):
        return _given(parting, runs)
    return (
        _setting(parting, runs)
        or _option(parting, runs)
        or _random(parting)
        or _unknown(parting, runs)
    )


def _given(parting: Parting, runs: Runs) -> Why:
    key = parting.keys[0]
    ours, theirs = (
        " ".join(sorted({row.form for row, _ in step.items() if row.key == key}))
        for step in parting.steps
    )
    # A batch of another shape takes other draws, so those are then no sign of a cause.
    is_older = any(first is not parting.steps for first in parting.generators.values())
    if (ours == theirs or is_older) and (found := _random(parting)):
        return found
    what = f"initial value of {key.name}" if key.kind == Kind.INITIAL else label(key)
    shapes = "" if ours == theirs else f": {runs.both(ours, theirs)}"
    return Why(Cause.INPUT, [f"The {what} differs{shapes}."])


def _setting(parting: Parting, runs: Runs) -> Why | None:
    """A setting that already differed while the runs agreed is no suspect."""
    a, b = parting.steps
    old = runs.changes(*(step.settings for step in parting.before)) if parting.before else {}
    on_cpu = "cuda" not in a.settings.get("device", "")
    sentences = [
        f"The inputs are the same, and {text}."
        for name, text in runs.changes(a.settings, b.settings).items()
        if old.get(name) != text and knowledge.applies(name, None, on_cpu)
    ]
    return Why(Cause.SETTING, sentences) if sentences else None


def _option(parting: Parting, runs: Runs) -> Why | None:
    """An optimizer's options show first in the parameters."""
    sentences = [
        f"In this step, {text}."
        for name, text in runs.changes(*(step.options for step in parting.steps)).items()
        if name.endswith(".training") or parting.keys[0].kind == Kind.PARAMETER
    ]
    return Why(Cause.PROGRAM, sentences) if sentences else None


def _random(parting: Parting) -> Why | None:
    names = " and of ".join(parting.generators)
    return Why(Cause.RANDOM, [f"The random state of {names} differs."]) if names else None


def _unknown(parting: Parting, runs: Runs) -> Why:
    settings = runs.changes(*(step.settings for step in parting.steps))
    sentences = [f"As in earlier steps, {text}." for text in settings.values()]
    sentences = sentences or ["The model's inputs, the settings and the random state are the same."]
    if parting.unequal:
        sentences.append(f"These have differed from the start: {some(sorted(parting.unequal))}.")
    if behind := runs.behind(None):
        sentences.append(f"By the reports, {behind}.")
    step = parting.steps[0].number
    steps = f"{step - 1}-{step}" if step else step
    return Why(None, sentences, f"Trace both runs with --trace-ops {steps}, to learn why.")
