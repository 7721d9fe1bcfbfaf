"""The recorded choices that this process is to make again."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from functools import cache

from identity import settings
from identity.choices import Choice, Value
from identity.errors import PinError, warn
from identity.patching import replace

_source: str | None = None  # the report, as messages name it; None if nothing is pinned
_by_name: Callable[[], Mapping[str, list[Choice]]] = dict


def start(undo: ExitStack, source: str, read: Callable[[], Iterable[Choice]]) -> None:
    """`read` is called when a choice is first needed."""

    @cache
    def by_name() -> dict[str, list[Choice]]:
        found = defaultdict(list)
        for choice in read():
            found[choice.name].append(choice)
        return found

    replace(undo, sys.modules[__name__], "_by_name", by_name)
    replace(undo, sys.modules[__name__], "_source", source)


def everything() -> list[Choice]:
    return [choice for named in _by_name().values() for choice in named]


def named(name: str) -> list[Choice]:
    return _by_name().get(name, [])


def values(question: Choice) -> list[Value]:
    """Those that were recorded for this question, the likeliest first."""
    answers = sorted(_answers(question), key=lambda choice: choice.among != question.among)
    return [choice.value for choice in answers]


def check(question: Choice, value: Value | None) -> None:
    """Complain, once for each kernel, unless `value` is the one that is pinned."""
    if _source is None:
        return
    exact = {c.shown for c in _answers(question) if c.among == question.among}
    if len(exact) > 1:
        why = "that run tuned it more than once, with different results"
    elif value not in values(question):
        why = _why_not(question)
    else:
        return
    remedy = "A run that is not strict tunes it, and its report can be pinned in turn."
    about = question.tuner, question.name
    complain(f"{question.name} for {question.case}: {why}.", remedy, about=about)


def complain(what: str, remedy: str, *, about: Hashable) -> None:
    """If a report is pinned, warn that it does not pin this. Raises PinError if strict."""
    if _source is None:
        return
    if settings.flag("IDENTITY_STRICT"):
        raise PinError(f"{_source} does not pin {what} {remedy}")
    warn(f"{_source} does not pin {what} The bits may differ.", once=(_source, about))


def _answers(question: Choice) -> list[Choice]:
    return [choice for choice in named(question.name) if choice.subject == question.subject]


def _why_not(question: Choice) -> str:
    alike = [c for c in named(question.name) if c.subject[:3] == question.subject[:3]]
    if same := _answers(question):
        return f"its choice ({same[0].shown:.200}) is no candidate here, or cannot run"
    if other := [choice for choice in alike if choice.arch != question.arch]:
        return f"its choice is for {other[0].arch}, and this is {question.arch}"
    return "its choice is for other code" if alike else "it has no such choice"
