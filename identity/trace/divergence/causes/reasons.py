"""A cause in words, and the phrases that set two runs side by side."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from identity.text import some
from identity.trace.divergence.causes import knowledge
from identity.trace.divergence.causes.knowledge import Difference
from identity.trace.divergence.result import Cause
from identity.trace.model import Operation


class Why(NamedTuple):
    cause: Cause | None
    sentences: Sequence[str]
    remedy: str | None = None  # if it is not the cause's usual one

    def adding(self, sentence: str) -> "Why":
        return self._replace(sentences=[*self.sentences, sentence])


class Runs(NamedTuple):
    names: tuple[str, str]
    differences: Sequence[Difference] = ()

    def both(self, first: object, second: object) -> str:
        return f"{first} in {self.names[0]} and {second} in {self.names[1]}"

    def changes(self, ours: Mapping[str, str], theirs: Mapping[str, str]) -> dict[str, str]:
        """A setting that only one release has is left to the reports."""
        return {
            name: f"{name} is {self.both(value, theirs[name])}"
            for name, value in ours.items()
            if theirs.get(name, value) != value
        }

    def behind(self, operation: Operation | None) -> str:
        """Such as "libcublasLt differs". Empty if the reports show no reason for another kernel."""
        names = list(dict.fromkeys(knowledge.behind_kernels(self.differences, operation)))
        return f"{some(names, 3)} {'differs' if len(names) == 1 else 'differ'}" if names else ""
