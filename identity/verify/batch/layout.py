"""Where the rows of a batch lie in the arguments, and the `batched` keyword that says so."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray

from identity.errors import InputError
from identity.verify.probes import Arguments, HostArray, Use

Rows = NDArray[np.intp]
# The batch dimension of each array that has one, by its position among the arguments or outputs.
Axes = Mapping[int, int]


class NoVerdictError(Exception):
    """The check could not fail, or could not be made, which says nothing about the code."""


class Layout(NamedTuple):
    rows: int
    axes: Axes
    counts: tuple[int, ...] = ()  # the positions of numbers that are proportional to the rows

    def __str__(self) -> str:
        names = {position: str(position) for position in (*self.axes, *self.counts)}
        names |= {at: f"{at} (dimension {axis})" for at, axis in self.axes.items() if axis}
        return ", ".join(names[position] for position in sorted(names))


def parse(batched: Any) -> dict[int, int]:
    """The keyword as positions with their dimensions. Raises InputError if it is malformed."""
    if isinstance(batched, Mapping):
        pairs = list(batched.items())
    else:
        several = isinstance(batched, Iterable) and not isinstance(batched, str | bytes)
        pairs = [(position, 0) for position in (batched if several else [batched])]
    if not pairs or not all(is_whole(at) and at >= 0 and is_whole(axis) for at, axis in pairs):
        raise InputError(
            "batched gives the positions of arguments, as in 0 or (0, 2), "
            f"or their batch dimensions, as in {{0: 1}}; not {batched!r}"
        )
    return {int(position): int(axis) for position, axis in pairs}


def validate(named: Axes, arguments: Arguments) -> Layout:
    """The layout that the keyword describes. Raises InputError if it does not fit the probes."""
    axes, lengths = {}, {}
    for position, axis in sorted(named.items()):
        what = f"batched names argument {position}"
        if position >= len(arguments):
            raise InputError(f"{what}, but the probes give only {len(arguments)}, counted from 0")
        argument = arguments[position]
        if is_whole(argument):
            lengths[position] = int(argument)
        elif not isinstance(argument, HostArray):
            raise InputError(f"{what}, which is {argument!r}: not an array, nor a count of rows")
        elif not -argument.stored.ndim <= axis < argument.stored.ndim:
            raise InputError(f"{what}, whose shape {argument.stored.shape} has no dimension {axis}")
        else:
            axes[position] = axis % argument.stored.ndim
            lengths[position] = argument.stored.shape[axis]
    inputs = [position for position in axes if is_input(arguments[position])]
    if not inputs:
        raise InputError("batched names no input array, so there are no rows to vary")
    rows = lengths[inputs[0]]
    for position, length in lengths.items():
        if rows and (length < rows or length % rows):
            raise InputError(
                f"batched names argument {position}, whose {length} is no multiple "
                f"of the {rows} rows of argument {inputs[0]}"
            )
    return Layout(rows, axes, tuple(position for position in lengths if position not in axes))


def is_whole(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_input(argument: object) -> TypeGuard[HostArray]:
    return isinstance(argument, HostArray) and argument.use is not Use.OUTPUT


def take(array: HostArray, axis: int, rows: int, chosen: Rows) -> HostArray:
    """Some of an array's `rows`. A row may span several indices, as in (batch * time, width)."""
    span = array.stored.shape[axis] // rows
    indices = (chosen[:, None] * span + np.arange(span)).ravel()
    return HostArray(array.dtype, np.ascontiguousarray(array.stored.take(indices, axis)), array.use)
