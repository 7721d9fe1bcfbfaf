"""Running code on a batch that is made of chosen rows."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from identity.verify.batch.layout import Layout, Rows, is_input, take
from identity.verify.claims import POISONS, Outputs
from identity.verify.probes import Arguments, HostArray, Use

Run = Callable[[int, Arguments, Arguments], Outputs]


class Batches:
    """`others` is a second draw of `arguments`, with the same shapes. It gives the foreign rows."""

    def __init__(self, run: Run, arguments: Arguments, others: Arguments) -> None:
        self._run, self.arguments, self.others = run, arguments, others
        # These arguments are outputs too, and come first among them, in this order.
        self.declared = [
            position
            for position, argument in enumerate(arguments)
            if isinstance(argument, HostArray) and argument.use is not Use.INPUT
        ]

    @cached_property
    def whole(self) -> Outputs:
        return self.run({})

    def run(self, replaced: Mapping[int, Any], poison: int = POISONS[0]) -> Outputs:
        """The outputs when the arguments at some positions are replaced."""
        arguments = tuple(replaced.get(at, given) for at, given in enumerate(self.arguments))
        return self._run(poison, arguments, self.others)

    def arranged(self, layout: Layout, sources: Rows) -> dict[int, Any]:
        """The batched arguments for a batch of `sources`, by position."""
        replaced = {at: self.scaled(at, layout.rows, len(sources)) for at in layout.counts}
        foreign = self.foreign(layout)
        for at, axis in layout.axes.items():
            own = self.arguments[at]
            both = np.concatenate([own.stored, foreign[at].stored], axis)
            replaced[at] = take(HostArray(own.dtype, both, own.use), axis, 2 * layout.rows, sources)
        return replaced

    def scaled(self, position: int, rows: int, size: int) -> Any:
        """A count in a batch of `size`. It keeps its type, which a kernel may depend on."""
        count = self.arguments[position]
        return type(count)(int(count) // rows * size)

    def foreign(self, layout: Layout) -> dict[int, HostArray]:
        """Other values for the batched arrays. Those come from the probes, so they are valid."""
        drawn = {at: self.others[at] for at in layout.axes}
        if self.differ(drawn):
            return drawn
        # The probes ignore their seed, so each row is replaced by its neighbour.
        rolled = np.roll(np.arange(layout.rows), 1)
        return {
            at: take(self.arguments[at], axis, layout.rows, rolled)
            for at, axis in layout.axes.items()
        }

    def differ(self, arrays: Mapping[int, HostArray]) -> bool:
        """Whether these arrays would change an input."""
        return any(
            is_input(array) and (array.bits != self.arguments[at].bits).any()
            for at, array in arrays.items()
        )
