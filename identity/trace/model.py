"""What a trace holds."""

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum, StrEnum
from typing import NamedTuple

UNKNOWN = 0  # stands for the fingerprint of a tensor that could not be read


class Kind(StrEnum):
    """What a tensor is to its step. They are in the order in which a difference spreads."""

    INITIAL = "initial value"  # of a parameter or a buffer, when it is first seen
    INPUT = "input"
    OUTPUT = "output"
    NOTE = "note"
    LOCAL_GRADIENT = "local gradient"  # before other ranks have added theirs
    GRADIENT = "gradient"
    PARAMETER = "parameter"
    BUFFER = "buffer"


class End(IntEnum):
    """What ends a step. Once a program has done one of these, the lesser ones end none."""

    CALL = 0  # of a module without parameters, or of a compiled function
    MODEL = 1
    OPTIMIZER = 2
    MARK = 3
    EXIT = 4  # What follows the last step is kept too, but is not counted as a step.


class Key(NamedTuple):
    kind: Kind
    owner: str  # the class of the outermost module; empty for a note
    name: str


class Row(NamedTuple):
    key: Key
    form: str  # such as "float32[4, 8]"


class Tensors(NamedTuple):
    """Tensors that were taken together. Most steps have the same rows, which are stored once."""

    rows: Sequence[Row]
    values: Sequence[int]


class Role(IntEnum):
    READ = 0
    WRITTEN = 1
    ALLOCATED = 2  # but not initialised
    UNDEFINED = 3  # It is written, but with padding or scratch space that means nothing.
    REPEATED = 4  # It was written by another run of the operation, on the same inputs.


class Operand(NamedTuple):
    role: Role
    storage: int  # a number that this process gave to the memory
    start: int  # in bytes from the start of the storage
    end: int
    is_dense: bool  # whether it has every byte between those
    form: str
    strides: Sequence[int]
    name: str  # of a parameter or a buffer; otherwise empty
    # What is written is taken in row-major order. What is read is taken in the order of memory,
    # so that a transposed view needs no new pass.
    value: int


class Place(NamedTuple):
    module: str | None = None  # its path in the outermost module, whose own is empty
    module_class: str | None = None
    file: str | None = None
    line: int | None = None
    is_backward: bool = False  # If it is, the rest is that of the forward operation.


class Source(IntEnum):
    """How an operation was seen."""

    DISPATCHER = 0
    COLLECTIVE = 1
    COMPILED = 2  # a kernel that Inductor wrote
    TRITON = 3
    UNSEEN = 4  # a launch that none of those made, whose operands are not known
    STEP = 5  # no operation, but one of the step's tensors being taken; the name is its key


class Operation(NamedTuple):
    name: str
    source: Source
    place: Place
    arguments: str  # those that are no tensors
    kernels: Sequence[str] | None  # None if they could not be seen
    random: int | None  # the state of the generator that it draws from
    operands: Sequence[Operand]
    settings: Mapping[str, str]

    def having(self, role: Role) -> list[Operand]:
        return [operand for operand in self.operands if operand.role == role]

    @property
    def signature(self) -> tuple[object, ...]:
        """The same for two that read and wrote the same bits, in whatever memory."""
        return self.name, *(operand.value for operand in self.operands)


class Step(NamedTuple):
    number: int
    end: End
    tensors: Sequence[Tensors]
    random: Mapping[str, int]  # at its end, of each generator that has been seeded or used
    settings: Mapping[str, str]  # One that changed within the step has each value, joined by ", ".
    options: Mapping[str, str]  # such as the learning rate
    operations: Sequence[Operation] | None  # None unless they were traced
    gaps: Sequence[str]  # what could not be seen into; each is given once in a trace

    def items(self) -> Iterator[tuple[Row, int]]:
        for rows, values in self.tensors:
            yield from zip(rows, values, strict=True)


def label(key: Key) -> str:
    """Such as "mixer.weight.grad", "output of Net" or "input ids of Net"."""
    if key.kind in (Kind.INPUT, Kind.OUTPUT):
        return " ".join(filter(None, [key.kind, key.name, "of", key.owner]))
    if key.kind == Kind.LOCAL_GRADIENT:
        return f"{key.name}.grad (local)"
    return f"{key.name}.grad" if key.kind == Kind.GRADIENT else key.name


def process_label(name: int | str) -> str:
    """A process goes by its rank, or else by its role."""
    return f"rank {name}" if isinstance(name, int) else name
