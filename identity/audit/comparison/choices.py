"""Where the tuners of two processes chose differently."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from identity.audit.comparison.changes import Change
from identity.choices import Choice
from identity.text import some

PIN = "To make the first run's tuning choices again, give its report to identity run --pin."


def changes(a: Sequence[Choice], b: Sequence[Choice]) -> Iterator[Change]:
    shared = {choice.question for choice in a} & {choice.question for choice in b}
    before, after = _by_place(a, shared), _by_place(b, shared)
    places = sorted({*before, *after})
    cases, kernels = Counter(p[:2] for p in places), Counter(p[0] for p in places)
    for place in places:
        name, case, code, _ = place
        if code and cases[name, case] > 1:
            case = f"{case}, code {code:.8}"
        subject = name if kernels[name] == 1 else f"({case}) {name}"
        yield from _of_case(subject, before[place], after[place])


def _by_place(
    choices: Sequence[Choice], shared: Collection[object]
) -> defaultdict[tuple[str, ...], dict[str, Choice]]:
    """What has no exact match goes by its name and case, so an edit does not hide a new choice."""
    found = defaultdict[tuple[str, ...], dict[str, Choice]](dict)
    for choice in choices:
        exact = (choice.code, choice.among) if choice.question in shared else ("", "")
        found[choice.name, choice.case, *exact][choice.shown] = choice
    return found


def _of_case(subject: str, a: dict[str, Choice], b: dict[str, Choice]) -> Iterator[Change]:
    if len(a) == len(b) == 1:
        ours, theirs = (choice.value for side in (a, b) for choice in side.values())
        for field in {**ours, **theirs}:
            if (old := ours.get(field, "none")) != (new := theirs.get(field, "none")):
                before, after = _only_in(old, new), _only_in(new, old)
                yield Change("choice", subject, f"{field} {before}", after, remedy=PIN)
    elif a.keys() != b.keys():
        before, after = (some([f"({shown:.100})" for shown in sorted(side)], 3) for side in (a, b))
        yield Change("choice", subject, before or "absent", after or "absent")


def _only_in(ours: str, theirs: str) -> str:
    """A template lists a dozen parameters, of which a few differ."""
    return ", ".join(part for part in ours.split(", ") if part not in theirs.split(", ")) or ours
