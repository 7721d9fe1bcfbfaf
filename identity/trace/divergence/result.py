"""What a comparison of two traces gives, and how an operation is named in it."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from identity.cuda.demangling import prototype
from identity.graph import launches
from identity.records import record
from identity.trace.model import Key, Operation


class Cause(StrEnum):
    NONDETERMINISTIC = "nondeterministic"
    KERNEL = "kernel"
    SETTING = "setting"
    INPUT = "input"
    RANDOM = "random"
    PROGRAM = "program"
    UNSEEN_WRITE = "unseen-write"


@record("identity.divergence")
class Divergence:
    """A field is None where it is not known."""

    step: int | None
    operation: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    tensors: tuple[str, ...] | None = None  # those of the step that differ, in the order seen
    cause: Cause | None = None
    rank: int | None = None  # where it began
    where: str | None = None  # the operation and its place, as a line to read
    explanation: tuple[str, ...] = ()
    remedy: str | None = None


class Column(NamedTuple):
    """Whether each tensor that both runs have at a step differs."""

    step: int
    differs: Mapping[Key, bool]


class Outcome(NamedTuple):
    """What comparing the traces of two runs has shown."""

    is_same: bool
    agreed: int  # how many steps
    divergence: Divergence | None  # It is None, too, if the traces could not be compared.
    summary: str
    nondeterministic: Sequence[str] = ()  # each operation that did not repeat itself, as `where`
    notes: Sequence[str] = ()  # what differs to no effect, and what could not be seen
    spread: Sequence[Column] = ()  # the steps around the divergence, or else the last ones


def where(operation: Operation) -> str:
    """Such as "aten.index_add in mixer (Mixer), train.py:27"."""
    module, cls, file, line, is_backward = operation.place
    text = operation.name
    if cls:
        within = f"{module} ({cls})" if module else cls
        text += f" in the backward pass of {within}" if is_backward else f" in {within}"
    elif is_backward:
        text += " in the backward pass"
    return f"{text}, {file.rpartition('/')[2]}:{line}" if file else text


def brief(kernel: str) -> str:
    """A kernel's symbol as its name, with whatever follows it."""
    symbol, space, rest = kernel.partition(" ")
    return launches.brief(prototype(symbol).name, 70) + space + rest
