"""What two traces show, as lines of text."""

from collections.abc import Iterator

from identity.text import abridged, count, some
from identity.trace.divergence.result import Outcome

_MOST_LISTED = 20


def lines(outcome: Outcome) -> Iterator[str]:
    """Each must be printed as one line."""
    yield outcome.summary
    divergence, listed = outcome.divergence, outcome.nondeterministic
    if divergence:
        said = divergence.where, *divergence.explanation, divergence.remedy
        yield from (f"  {line}" for line in said if line)
        if tensors := divergence.tensors:
            yield f"What differs: {some(tensors, 4)}."
    if listed and list(listed) != [divergence and divergence.where]:
        yield f"On the same inputs, {count(len(listed), 'operation')} gave other bits:"
        yield from (f"  {line}" for line in abridged(listed, _MOST_LISTED))
    yield from abridged(outcome.notes, _MOST_LISTED)
