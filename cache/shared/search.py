"""What came of looking for one request on the remote."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from identity.cache.artifact import Artifact
from identity.cache.keys import CompileKey

Compare = Callable[[CompileKey], Sequence[str]]  # how an earlier build differs from this one


class Search(NamedTuple):
    artifact: Artifact | None = None
    unfit: Sequence[CompileKey] = ()  # trusted builds of the request that do not hold here
    damaged: str | None = None  # why an entry with a trusted signer's name was refused
    untrusted: str | None = None  # why one with another signer's name was
    problem: str | None = None  # why the remote could not be searched, as a sentence

    def reasons(self, compare: Compare | None) -> Iterator[str]:
        """Why the remote served nothing."""
        if compare and self.unfit:
            nearest = min(map(compare, self.unfit), key=len)
            yield f"the remote has it, but built from other inputs: {', '.join(nearest)}"
        for refusal in filter(None, (self.damaged, self.untrusted)):
            yield f"the remote has an entry for it that is refused: {refusal}"
        if self.problem:
            yield self.problem
        if not any(self):
            yield "the remote does not have it"
