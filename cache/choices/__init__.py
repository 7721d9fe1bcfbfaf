"""Who makes a timed choice: the pinned report, another rank, or else the framework's tuner."""

from collections.abc import Callable

from identity.cache.choices import pin, sharing
from identity.choices import Choice, Value
from identity.findings import Finding
from identity.records import replace
from identity.runtime import registry

Use = Callable[[Value], Value | None]


def choose(
    question: Choice,
    tune: Callable[[], Value],
    use: Use,
    *,
    drain: Callable[[], None] = lambda: None,
    may_communicate: bool = False,
) -> Choice:
    """Have the choice made, and record it. Raises PinError if strict and the pin has no answer.

    `tune` is the framework's own way, by timing or from its cache. `use` applies a value without
    timing and returns the one that is then in force, or None if it does not fit and nothing was
    applied. `drain` waits for the GPU. `sharing.tune_once` says why it is needed, and
    `may_communicate` too.
    """
    value = next(filter(None, map(use, pin.values(question))), None)
    pin.check(question, value)
    value = value or sharing.tune_once(question, tune, use, drain, may_communicate)
    registry.add_choice(made := replace(question, value=value))
    return made


def recall(choice: Choice) -> None:
    """Record a choice that comes with code from a framework's cache."""
    pin.check(choice, choice.value)
    registry.add_choice(choice)


def unreadable(what: str) -> Finding:
    """The finding for something that is chosen by timing, where we cannot see the result."""
    return Finding(
        "choice-unreadable",
        f"{what} is chosen by timing, and that choice can be neither recorded nor pinned",
        remedy="Turn it off where two runs must give the same bits.",
    )


def report_unreadable(finding: Finding) -> None:
    registry.add_finding(finding)
    pin.complain(f"everything: {finding.message}.", finding.remedy, about=finding)
