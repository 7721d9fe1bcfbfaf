"""Which operation wrote what another reads, in one run."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from identity.trace.model import UNKNOWN, Operand, Operation, Role, Source, Step

_WRITES = Role.WRITTEN, Role.ALLOCATED, Role.UNDEFINED


class Use(NamedTuple):
    at: int  # the operation's position
    operand: Operand


class Flow:
    def __init__(self, steps: Iterable[Step]) -> None:
        self.operations: list[Operation] = []
        self.steps: list[int] = []  # that of each operation
        for step in steps:
            self.operations += step.operations or ()
            self.steps += [step.number] * len(step.operations or ())
        self.values: set[int] = set()
        self._reads = defaultdict[int, list[Use]](list)
        self._writes = defaultdict[int, list[Use]](list)
        for at, operation in enumerate(self.operations):
            for operand in operation.operands:
                if operand.role != Role.REPEATED:
                    self.values.add(operand.value)
                    uses = self._writes if operand.role in _WRITES else self._reads
                    uses[operand.storage].append(Use(at, operand))

    def signature(self, at: int) -> object:
        return self.steps[at], self.operations[at].signature

    @cached_property
    def signatures(self) -> set[object]:
        return set(map(self.signature, range(len(self.operations))))

    def reads(self, at: int) -> list[Use]:
        return [Use(at, operand) for operand in self.operations[at].having(Role.READ)]

    def sources(self, read: Use) -> list[Use]:
        """The last writes to its bytes, newest first."""
        found, left = [], [(read.operand.start, read.operand.end)]
        for write in _before(self._writes, read):
            start, end = write.operand.start, write.operand.end
            if any(start < high and low < end for low, high in left):
                found.append(write)
                if write.operand.is_dense or _is_alike(write.operand, read.operand):
                    pieces = [
                        ((low, min(high, start)), (max(low, end), high)) for low, high in left
                    ]
                    left = [(low, high) for both in pieces for low, high in both if low < high]
                if not left:
                    break
        return found

    def last_seen(self, read: Use) -> Use | None:
        """The read of the same bytes before this one."""
        earlier = (use for use in _before(self._reads, read) if use.operand.value != UNKNOWN)
        return next((use for use in earlier if _is_alike(use.operand, read.operand)), None)

    def unseen_between(self, start: int, end: int) -> list[Operation]:
        return [each for each in self.operations[start:end] if each.source == Source.UNSEEN]


def _before(uses: dict[int, list[Use]], read: Use) -> Iterator[Use]:
    of_storage = uses.get(read.operand.storage, []) if read.operand.storage else []
    return (
        of_storage[n] for n in reversed(range(bisect_left(of_storage, read.at, key=itemgetter(0))))
    )


def _is_alike(a: Operand, b: Operand) -> bool:
    is_same_range = (a.start, a.end) == (b.start, b.end)
    return is_same_range and ((a.is_dense and b.is_dense) or sorted(a.strides) == sorted(b.strides))


def repeats(operation: Operation) -> bool | None:
    """Whether it gave the same again on the same inputs. None if that was not tried."""
    again = [operand.value for operand in operation.having(Role.REPEATED)]
    written = [operand.value for operand in operation.having(Role.WRITTEN)]
    if not (again and written) or UNKNOWN in (*again, *written):
        return None
    return again == written * (len(again) // len(written))
