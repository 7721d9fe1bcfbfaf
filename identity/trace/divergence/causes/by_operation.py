"""The cause at the operation where a difference began."""

from collections.abc import Iterator, Sequence

from identity.text import count, some
from identity.trace.divergence.causes import knowledge
from identity.trace.divergence.causes.reasons import Runs, Why
from identity.trace.divergence.dataflow import Finding, Root
from identity.trace.divergence.flow import repeats
from identity.trace.divergence.result import Cause, brief, where
from identity.trace.model import UNKNOWN, Operation, Role, Source

# These change which operations run, and with what arguments, without being one themselves.
_FROM_OUTSIDE = Cause.INPUT, Cause.RANDOM, Cause.SETTING
_NO_REPEAT = "On the same inputs it gives different outputs: it is nondeterministic."
FROM_A_COLLECTIVE = Why(
    None,
    ["This rank's inputs to it are the same, so another rank's differ, or its sums do."],
    "Compare the traces of all the ranks.",
)


def why(root: Root, a: Operation | None, b: Operation | None, by_step: Why, runs: Runs) -> Why:
    if root.operand and a:
        is_result = a.source == Source.STEP
        what = a.name if is_result else f"Its input {root.operand.name or root.operand.form}"
        return _outside(what, by_step) if root.finding == Finding.OUTSIDE else _unseen(what, root)
    if not (a and b):
        return _program(f"Only {runs.names[a is None]} has this operation here.", by_step)
    if root.finding == Finding.OTHER_OPERATION:
        return _other_operation(a, b, by_step, runs)
    return _given_otherwise(a, b, by_step, runs) or _given_the_same(root, a, b, by_step, runs)


def _outside(what: str, by_step: Why) -> Why:
    text = f"{what} differs, and no traced operation made it."
    # Python's and NumPy's draws, and those of a loader's workers, reach a run only as data.
    if by_step.cause == Cause.RANDOM:
        return Why(Cause.RANDOM, [text, *by_step.sentences])
    return Why(Cause.INPUT, [text])


def _unseen(what: str, root: Root) -> Why:
    found = Why(Cause.UNSEEN_WRITE, [f"{what} has changed, and no traced operation wrote it."])
    if root.allocation:
        text = f"{what} is from {where(root.allocation)}, and no traced operation wrote all of it."
        found = Why(found.cause, [text], "Initialise it, or look in the extension that writes it.")
    launches = dict.fromkeys(where(each._replace(name=brief(each.name))) for each in root.suspects)
    if launches:
        return found.adding(f"These kernels ran unseen before it: {some(list(launches), 3)}.")
    return found


def _program(text: str, by_step: Why) -> Why:
    cause = by_step.cause if by_step.cause in _FROM_OUTSIDE else Cause.PROGRAM
    return Why(cause, [text, *(by_step.sentences if by_step.cause else ())])


def _other_operation(a: Operation, b: Operation, by_step: Why, runs: Runs) -> Why:
    text = f"In its place, {runs.names[1]} has {where(b)}."
    if a.name == b.name:
        text = "Its inputs are the results of different operations."
    if by_step.cause not in _FROM_OUTSIDE:
        if settings := _settings(a, b, runs):
            return Why(Cause.SETTING, [text, *(f"The setting {each}." for each in settings)])
        ours, theirs = ({x.value for x in each.having(Role.READ)} - {UNKNOWN} for each in (a, b))
        if a.source == b.source == Source.COMPILED and ours == theirs and runs.behind(a):
            return Why(Cause.KERNEL, [text, f"By the reports, {runs.behind(a)}."])
    return _program(text, by_step)


def _given_otherwise(a: Operation, b: Operation, by_step: Why, runs: Runs) -> Why | None:
    """The cause, if the two calls differ in anything besides the values of their inputs."""
    if a.random != b.random:
        return Why(Cause.RANDOM, ["Same inputs, but the random state differs."])
    if a.arguments != b.arguments or forms(a) != forms(b):
        text = f"Its arguments differ: {runs.both(_only_in(a, b), _only_in(b, a))}."
        return _program(text, by_step)
    if settings := _settings(a, b, runs):
        return Why(Cause.SETTING, [f"Same inputs, but {text}." for text in settings])
    ours, theirs = ([tuple(x.strides) for x in each.having(Role.READ)] for each in (a, b))
    layout = [] if ours == theirs else [f"Its inputs' strides are {runs.both(ours, theirs)}."]
    if a.kernels and b.kernels and a.kernels != b.kernels:
        if False in (repeats(a), repeats(b)):  # The same kernel in both runs would not help.
            return Why(Cause.NONDETERMINISTIC, [_NO_REPEAT], knowledge.how_to_repeat(a))
        behind = f", and {runs.behind(a)}" if runs.behind(a) else ""
        kernels = _kernels(a.kernels, b.kernels, runs)
        return Why(Cause.KERNEL, [f"Same inputs, another kernel{behind}.", *kernels, *layout])
    return Why(Cause.PROGRAM, layout) if layout else None


def _given_the_same(root: Root, a: Operation, b: Operation, by_step: Why, runs: Runs) -> Why:
    """Unless it was seen not to repeat itself, it is nondeterministic only as the last resort."""
    if a.source == Source.COLLECTIVE:
        return FROM_A_COLLECTIVE
    tried = repeats(a), repeats(b)
    if False not in tried:
        if behind := runs.behind(a):
            return Why(Cause.KERNEL, [f"Same inputs, and kernels of the same names, but {behind}."])
        if by_step.cause == Cause.RANDOM and not knowledge.is_pytorchs(a.name):
            return by_step  # It may draw without saying so.
        if root.has_garbage and (True in tried or a.source == Source.DISPATCHER):
            text = "It writes a part of a tensor whose other elements were never initialised."
            return Why(Cause.UNSEEN_WRITE, [text], "Initialise that tensor, as with torch.zeros.")
    text = "Same inputs, same kernel, different output: it is nondeterministic."
    if root.finding == Finding.NO_REPEAT:
        text = _NO_REPEAT
    elif a.kernels is None or b.kernels is None:
        text = "Same inputs, different output: it is nondeterministic, unless another kernel ran."
    return Why(Cause.NONDETERMINISTIC, [text], knowledge.how_to_repeat(a))


def _settings(a: Operation, b: Operation, runs: Runs) -> list[str]:
    changes = runs.changes(a.settings, b.settings).items()
    return [text for name, text in changes if any(knowledge.reads(x, name) for x in (a, b))]


def _kernels(ours: Sequence[str], theirs: Sequence[str], runs: Runs) -> Iterator[str]:
    for name, own, other in zip(runs.names, (ours, theirs), (theirs, ours), strict=True):
        only = [brief(kernel) for kernel in own if kernel not in other]
        yield f"In {name}: {some(only, 2) or count(len(own), 'launch', 'launches')}"


def forms(operation: Operation) -> list[str]:
    return [each.form for each in operation.operands if each.role in (Role.READ, Role.WRITTEN)]


def _only_in(a: Operation, b: Operation) -> str:
    ours, theirs = ([*each.arguments.split("; "), *forms(each)] for each in (a, b))
    own = dict.fromkeys(part for part in ours if part and part not in theirs)
    return some(list(own), 3)[:200] or "the default"
