"""Why two runs part, with a remedy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from identity.records import replace
from identity.text import count, some
from identity.trace.divergence import knowledge
from identity.trace.divergence.dataflow import Finding, Root, Search
from identity.trace.divergence.flow import Flow, repeats
from identity.trace.divergence.knowledge import Difference
from identity.trace.divergence.result import Cause, Divergence, brief, where
from identity.trace.divergence.steps import Pair, Parting
from identity.trace.model import End, Kind, Operand, Operation, Role, Source, label

_REMEDIES = {
    Cause.KERNEL: "Use the same libraries and GPU model, and fix any choice made by timing.",
    Cause.SETTING: "Give it the same value in both runs.",
    Cause.INPUT: "Give both runs the same data, in the same order, and the same checkpoint.",
    Cause.RANDOM: "Seed each generator, and give any extra draws a generator of their own.",
    Cause.PROGRAM: "Compare the runs' code and arguments there.",
    Cause.UNSEEN_WRITE: "Look for an extension, a NumPy view or another thread that writes there.",
}


class Why(NamedTuple):
    cause: Cause | None
    sentences: Sequence[str]
    remedy: str | None = None


class Explainer:
    def __init__(
        self, parting: Parting, names: tuple[str, str], differences: Sequence[Difference]
    ) -> None:
        self._parting, self._names, self._differences = parting, names, differences
        self.is_from_a_collective = False

    def divergence(self) -> Divergence:
        parting = self._parting
        step, operation, why = parting.steps[0].number, None, self._by_step()
        if found := self._search():
            root, pair, step = found
            operation = next((each for each in pair if each and each.source != Source.STEP), None)
            why = self._by_operation(root, pair, why)
            if why.cause == Cause.UNSEEN_WRITE and not operation and root.suspects:
                operation = root.suspects[0]
        if why.cause == Cause.RANDOM and parting.generators:
            first = min(parting.generators.values(), key=lambda pair: pair[0].number)
            sentences, draw = list(why.sentences), self._extra_draw(first)
            if draw:
                sentences.append(draw[1])
            if first[0].number < step:
                sentences.append(f"The results follow at step {step}.")
                step, operation = first[0].number, draw[0] if draw else operation
            why = why._replace(sentences=sentences)
        has_stepped = parting.steps[0].end == End.OPTIMIZER
        if (
            has_stepped
            and {key.kind for key in parting.results} <= {Kind.OUTPUT, Kind.NOTE}
            and parting.results
        ):
            why = why._replace(
                sentences=[*why.sentences, "This step's gradients and weights agree."]
            )
        divergence = Divergence(
            step,
            tensors=tuple(dict.fromkeys(map(label, parting.keys))) or None,
            cause=why.cause,
            explanation=tuple(why.sentences),
            remedy=why.remedy or (why.cause and _REMEDIES[why.cause]),
        )
        if not operation:
            return divergence
        module, _, file, line, _ = operation.place
        located = {"module": module, "file": file, "line": line, "where": where(operation)}
        return replace(divergence, operation=operation.name, **located)

    # What the steps alone can say.

    def _by_step(self) -> Why:
        (a, b), before, keys, _, generators, unequal = self._parting
        if not keys:
            return Why(Cause.PROGRAM, ["The runs have no model in common."])
        first = keys[0]
        is_given = first.kind in (Kind.INITIAL, Kind.INPUT)
        forms = [{row.form for row, _ in step.items() if row.key == first} for step in (a, b)]
        # A batch of another shape takes other draws, so that is no sign of a cause.
        is_new = all(pair[0] is a for pair in generators.values())
        if generators and is_given and (forms[0] == forms[1] or not is_new):
            return self._random()
        if is_given:
            what = f"The initial value of {first.name}" if first.kind == Kind.INITIAL else None
            shapes = self._both(*map(" ".join, map(sorted, forms))) if forms[0] != forms[1] else ""
            text = f"{what or f'The {label(first)}'} differs{shapes and f': {shapes}'}."
            return Why(Cause.INPUT, [text])
        on_cpu = "cuda" not in a.settings.get("device", "")
        settings = self._changes(a.settings, b.settings)
        old = self._changes(before[0].settings, before[1].settings) if before else {}
        new = [
            text
            for name, text in settings.items()
            if old.get(name) != text and knowledge.applies(name, None, on_cpu)
        ]
        if new:
            return Why(Cause.SETTING, [f"The inputs are the same, and {text}." for text in new])
        options = self._changes(a.options, b.options)
        if first.kind != Kind.PARAMETER:  # An optimizer's options would show only there.
            options = {name: text for name, text in options.items() if name.endswith(".training")}
        if options:
            return Why(Cause.PROGRAM, [f"In this step, {text}." for text in options.values()])
        if generators:
            return self._random()
        sentences = ["The model's inputs, the settings and the random state are the same."]
        if settings:
            sentences = [f"As in earlier steps, {text}." for text in settings.values()]
        if unequal:
            sentences.append(f"These have differed from the start: {some(sorted(unequal))}.")
        if behind := self._behind(None):
            sentences.append(f"By the reports, {behind}.")
        return Why(None, sentences, f"Trace both runs with --trace-ops {a.number}, to learn why.")

    def _random(self) -> Why:
        names = " and of ".join(self._parting.generators)
        return Why(Cause.RANDOM, [f"The random state of {names} differs."])

    def _extra_draw(self, pair: Pair) -> tuple[Operation, str] | None:
        if pair[0].operations is None or pair[1].operations is None:
            return None
        draws = [
            [each for each in step.operations or () if each.random is not None] for step in pair
        ]
        kinds = [[(each.name, each.place.module, _forms(each)) for each in some] for some in draws]
        if len(draws[0]) == len(draws[1]):
            return None
        more = int(len(draws[1]) > len(draws[0]))
        shared = zip(*kinds, strict=False)
        extra = draws[more][
            next((n for n, (x, y) in enumerate(shared) if x != y), len(draws[1 - more]))
        ]
        return extra, f"Only {self._names[more]} draws with {where(extra)}."

    # What the operations say.

    def _search(self) -> tuple[Root, list[Operation | None], int] | None:
        parting = self._parting
        if any(step.operations is None for step in parting.steps):
            return None
        pairs = [parting.steps]
        if parting.before and all(step.operations is not None for step in parting.before):
            pairs.insert(0, parting.before)
        flows = [Flow(steps) for steps in zip(*pairs, strict=True)]
        search = Search(flows[0], flows[1], parting.unequal)
        if not (root := search.root(map(label, parting.results))):
            return None
        found = [(flow, at) for flow, at in zip(flows, root.at, strict=True)]
        pair = [None if at is None else flow.operations[at] for flow, at in found]
        step = next(flow.steps[at] for flow, at in found if at is not None)
        # A batch that is loaded ahead belongs to the step that it is for.
        return root, pair, parting.steps[0].number if root.finding == Finding.OUTSIDE else step

    def _by_operation(self, root: Root, pair: Sequence[Operation | None], by_step: Why) -> Why:
        a, b = pair
        what = _named(root.operand, a)
        if root.finding == Finding.OUTSIDE:
            text = f"{what} differs, and no traced operation made it."
            # Python's and NumPy's draws, and a loader's workers', reach a run only as data.
            if by_step.cause == Cause.RANDOM:
                return Why(Cause.RANDOM, [text, *by_step.sentences])
            return Why(Cause.INPUT, [text])
        if root.finding in (Finding.CHANGED, Finding.UNWRITTEN):
            return _unseen(root, what)
        if not (a and b) or root.finding == Finding.OTHER_OPERATION:
            return self._other_operation(a, b, by_step)
        return self._same_inputs(root, a, b, by_step)

    def _other_operation(self, a: Operation | None, b: Operation | None, by_step: Why) -> Why:
        if not (a and b):
            text = f"Only {self._names[a is None]} has this operation here."
        elif a.name == b.name:
            text = "Its inputs are the results of different operations."
        else:
            text = f"In its place, {self._names[1]} has {where(b)}."
        if by_step.cause in (Cause.INPUT, Cause.RANDOM, Cause.SETTING):
            return Why(by_step.cause, [text, *by_step.sentences])
        if a and b and (settings := self._settings(a, b)):
            return Why(Cause.SETTING, [text, *(f"The setting {each}." for each in settings)])
        if a and b and a.name != b.name and Source.COMPILED in (a.source, b.source):
            values = [{each.value for each in one.having(Role.READ)} - {0} for one in (a, b)]
            if a.source == b.source and values[0] == values[1] and self._behind(a):
                return Why(Cause.KERNEL, [text, f"By the reports, {self._behind(a)}."])
        return Why(
            Cause.PROGRAM,
            [
                f"The runs do different operations. {text}",
                *(by_step.sentences if by_step.cause else ()),
            ],
        )

    def _same_inputs(self, root: Root, a: Operation, b: Operation, by_step: Why) -> Why:
        is_random = a.random is not None and a.random != b.random
        if is_random:
            return Why(Cause.RANDOM, ["Same inputs, but the random state differs."])
        if a.arguments != b.arguments or _forms(a) != _forms(b):
            text = f"Its arguments differ: {self._both(*_arguments(a, b))}."
            if by_step.cause in (Cause.INPUT, Cause.RANDOM, Cause.SETTING):
                return Why(by_step.cause, [text, *by_step.sentences])
            return Why(Cause.PROGRAM, [text])
        if settings := self._settings(a, b):
            return Why(Cause.SETTING, [f"Same inputs, but {text}." for text in settings])
        behind, does_repeat = self._behind(a), [repeats(a), repeats(b)]
        strides = [[tuple(each.strides) for each in one.having(Role.READ)] for one in (a, b)]
        layout = (
            []
            if strides[0] == strides[1]
            else [f"Its inputs' strides are {self._both(*map(str, strides))}."]
        )
        if a.kernels and b.kernels and a.kernels != b.kernels:
            text = f"Same inputs, another kernel{behind and f', and {behind}'}."
            return Why(Cause.KERNEL, [text, *self._kernels(a.kernels, b.kernels), *layout])
        if layout:
            return Why(Cause.PROGRAM, layout)
        if a.source == Source.COLLECTIVE:
            self.is_from_a_collective = True
            text = (
                "This rank's inputs to it are the same, so another rank's differ, or its sums do."
            )
            return Why(None, [text], "Compare the traces of all the ranks.")
        if False not in does_repeat:
            if behind:
                return Why(
                    Cause.KERNEL, [f"Same inputs, and kernels of the same names, but {behind}."]
                )
            if by_step.cause == Cause.RANDOM and not a.name.startswith(
                ("aten.", "triton_", "cpp_")
            ):
                return by_step  # It may draw without saying so.
            if root.doubt and (True in does_repeat or a.source == Source.DISPATCHER):
                text = "It writes a part of a tensor whose other elements were never initialised."
                return Why(
                    Cause.UNSEEN_WRITE, [text], "Initialise that tensor, as with torch.zeros."
                )
            if a.random is not None and by_step.cause == Cause.RANDOM:
                return by_step
        text = "Same inputs, same kernel, different output: it is nondeterministic."
        if root.doubt == 1:
            text = "On the same inputs it gives different outputs: it is nondeterministic."
        elif a.kernels is None or b.kernels is None:
            text = (
                "Same inputs, different output: it is nondeterministic, unless another kernel ran."
            )
        return Why(Cause.NONDETERMINISTIC, [text], knowledge.how_to_repeat(a))

    def _settings(self, a: Operation, b: Operation) -> list[str]:
        ours, theirs = knowledge.settings_of(a), knowledge.settings_of(b)
        changes = self._changes(a.settings, b.settings)
        return [text for name, text in changes.items() if name in ours or name in theirs]

    def _changes(self, ours: Mapping[str, str], theirs: Mapping[str, str]) -> dict[str, str]:
        """A setting that only one release has is left to the reports."""
        return {
            name: f"{name} is {self._both(value, theirs[name])}"
            for name, value in ours.items()
            if theirs.get(name, value) != value
        }

    def _both(self, first: str, second: str) -> str:
        return f"{first} in {self._names[0]} and {second} in {self._names[1]}"

    def _behind(self, operation: Operation | None) -> str:
        names = list(dict.fromkeys(knowledge.behind_kernels(self._differences, operation)))
        return f"{some(names, 3)} {'differs' if len(names) == 1 else 'differ'}" if names else ""

    def _kernels(self, ours: Sequence[str], theirs: Sequence[str]) -> Iterator[str]:
        for name, own, other in zip(self._names, (ours, theirs), (theirs, ours), strict=True):
            only = [brief(kernel) for kernel in own if kernel not in other]
            yield f"In {name}: {some(only, 2) or count(len(own), 'launch', 'launches')}"


def _unseen(root: Root, what: str) -> Why:
    if root.finding == Finding.CHANGED:
        sentences, remedy = [f"{what} has changed, and no traced operation wrote it."], None
    else:
        sentences = [f"{what} was allocated, and no traced operation wrote all of it."]
        remedy = "Initialise it, or look in the extension that writes it."
    if launches := list(
        dict.fromkeys(where(e._replace(name=brief(e.name))) for e in root.suspects)
    ):
        sentences.append(f"No traced operation made these launches before it: {some(launches, 3)}.")
    return Why(Cause.UNSEEN_WRITE, sentences, remedy)


def _named(operand: Operand | None, operation: Operation | None) -> str:
    if operation and operation.source == Source.STEP:
        return operation.name
    return f"Its input {operand.name or operand.form}" if operand else ""


def _forms(operation: Operation) -> list[str]:
    return [each.form for each in operation.operands if each.role in (Role.READ, Role.WRITTEN)]


def _arguments(a: Operation, b: Operation) -> list[str]:
    parts = [[*each.arguments.split("; "), *_forms(each)] for each in (a, b)]
    own = ([part for part in ours if part not in theirs] for ours, theirs in (parts, parts[::-1]))
    return [some(list(dict.fromkeys(filter(None, each))), 3)[:200] or "the default" for each in own]
