"""The operation at which a difference began.

The search starts from the results that differ, and goes back through both runs at once, along the
inputs that differ. So it never visits logging, or padding that no result depends on.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from identity.trace.divergence.flow import Flow, Use, repeats
from identity.trace.model import UNKNOWN, Operand, Operation, Role, Source


class Finding(Enum):
    SAME_INPUTS = auto()
    NO_REPEAT = auto()  # Its inputs differ, but it was seen to give other outputs on one of them.
    OTHER_OPERATION = auto()
    OUTSIDE = auto()  # It reads what no traced operation has made.
    CHANGED = auto()  # It reads what has changed since it was last written or read.
    UNWRITTEN = auto()  # It reads what was allocated, and not written by a traced operation.


class Root(NamedTuple):
    finding: Finding
    at: tuple[int | None, int | None]  # in each run
    operand: Operand | None = None  # that it reads
    suspects: Sequence[Operation] = ()  # launches that may have written it
    # 0 if nothing else can explain the difference. Memory that was never initialised differs in any
    # two runs, so what rests on that comes last.
    doubt: int = 0
    allocation: Operation | None = None  # of the operand, if that was never written
    has_garbage: bool = False  # It writes into memory that was never initialised.

    def order(self) -> tuple[int, int]:
        return self.doubt, min(at for at in self.at if at is not None)


class Search:
    def __init__(self, first: Flow, second: Flow, unequal: frozenset[str]) -> None:
        """`unequal` has the parameters and buffers that have differed from the start."""
        self._flows, self._unequal = (first, second), unequal
        self._roots: list[Root] = []
        self._waiting: list[tuple[int, int]] = []
        self._visited: set[tuple[int, int]] = set()

    def root(self, labels: Iterable[str]) -> Root | None:
        """Where the difference began in the step's tensors that have these labels."""
        first, second = (_taken(flow, other) for flow, other in (self._flows, self._flows[::-1]))
        for label in labels:
            self._waiting += zip(first[label], second[label], strict=False)
        while self._waiting:
            if (pair := self._waiting.pop()) not in self._visited:
                self._visited.add(pair)
                self._visit(*pair)
        if not self._roots:
            return None
        # One run's own search may have come to an operation that the other run has too.
        paired = [root for root in self._roots if root.finding != Finding.OTHER_OPERATION]
        known = {side for root in paired for side in enumerate(root.at)}
        alone = [root for root in self._roots if known.isdisjoint(enumerate(root.at))]
        root = min(map(self._with_doubt, [*paired, *alone]), key=Root.order)
        return self._behind(root) or root

    def _with_doubt(self, root: Root) -> Root:
        """If the other run has the very same operation elsewhere, the pair may be a mismatch."""
        for flow, other, at in zip(self._flows, self._flows[::-1], root.at, strict=True):
            if at is not None and flow.signature(at) in other.signatures:
                return root._replace(doubt=max(root.doubt, 2))
        return root

    def _visit(self, i: int, j: int) -> None:
        a, b = self._flows[0].operations[i], self._flows[1].operations[j]
        reads = self._flows[0].reads(i), self._flows[1].reads(j)
        is_other_step = self._flows[0].steps[i] != self._flows[1].steps[j]
        if is_other_step or a.name != b.name or len(reads[0]) != len(reads[1]):
            self._part_ways([i], [j], (i, j))
            return
        is_explained = has_garbage = False
        for x, y in zip(*reads, strict=True):
            if _may_differ(x.operand, y.operand):
                explained = self._follow(x, y)
                is_explained |= explained is True
                has_garbage |= explained is None
        if a.source == Source.STEP:
            return
        has_varied = False in (repeats(a), repeats(b))
        is_guilty = has_varied or a.kernels != b.kernels or a.random != b.random
        if not is_explained:
            doubt = 2 if has_garbage and not is_guilty else 0
            self._roots.append(
                Root(Finding.SAME_INPUTS, (i, j), doubt=doubt, has_garbage=has_garbage)
            )
        elif has_varied:
            self._roots.append(Root(Finding.NO_REPEAT, (i, j), doubt=1))

    def _follow(self, x: Use, y: Use) -> bool | None:
        """Whether this input explains a difference. None if it holds only garbage to overwrite."""
        is_known = UNKNOWN not in (x.operand.value, y.operand.value)
        sources = self._flows[0].sources(x), self._flows[1].sources(y)
        ours, theirs = ([w for w in some if w.operand.role == Role.WRITTEN] for some in sources)
        if len(ours) != len(theirs):
            if is_known:
                self._part_ways([w.at for w in ours], [w.at for w in theirs], (x.at, y.at))
            return is_known
        differing = [
            (v.at, w.at)
            for v, w in zip(ours, theirs, strict=True)
            if _may_differ(v.operand, w.operand) and (is_known or v.operand.value != UNKNOWN)
        ]
        self._waiting += differing
        if differing:
            return True
        operation = self._flows[0].operations[x.at]
        is_output = any(w.storage == x.operand.storage for w in operation.having(Role.WRITTEN))
        unwritten = [w for w in sources[0] if w.operand.role != Role.WRITTEN]
        if any(w.operand.role == Role.UNDEFINED for w in unwritten):
            return False
        if not is_known:
            if ours or is_output:
                return False
            root = Root(Finding.OUTSIDE, (x.at, y.at), x.operand, doubt=2)
        elif not ours and (pair := self._collectives_finished_by(x.at, y.at)):
            self._waiting.append(pair)
            return True
        elif _is_overwritten(x.operand, operation):
            return None
        elif unwritten and not x.operand.name:
            suspects = self._flows[0].unseen_between(unwritten[-1].at, x.at)
            if is_output and not suspects:
                return None
            allocation, doubt = self._flows[0].operations[unwritten[-1].at], 0 if suspects else 3
            root = Root(Finding.UNWRITTEN, (x.at, y.at), x.operand, suspects, doubt, allocation)
        elif ours and (x.operand.strides != y.operand.strides or x.operand.form != y.operand.form):
            return False  # The same values are viewed, or laid out, in another way.
        else:
            root = self._changed_or_outside(x, y, ours, theirs)
        self._roots.append(root)
        return True

    def _collectives_finished_by(self, *positions: int) -> tuple[int, int] | None:
        """A backend may copy a collective's result into place, from memory of its own."""
        found = []
        for flow, at in zip(self._flows, positions, strict=True):
            written = flow.operations[at].having(Role.WRITTEN)
            before = flow.sources(Use(at, written[0])) if written else []
            if not before or flow.operations[before[0].at].source != Source.COLLECTIVE:
                return None
            found.append(before[0].at)
        return found[0], found[1]

    def _changed_or_outside(self, x: Use, y: Use, ours: list[Use], theirs: list[Use]) -> Root:
        changes, suspects = 0, []
        for flow, read, writes in zip(self._flows, (x, y), (ours, theirs), strict=True):
            seen = flow.last_seen(read)
            if seen and seen.operand.value == read.operand.value:
                continue
            changes += seen is not None
            if earlier := [use.at for use in (seen, *writes[:1]) if use]:
                suspects += flow.unseen_between(max(earlier), read.at)
        if ours:  # The runs may read different rows of one table.
            is_changed = (
                x.operand.start - ours[0].operand.start == y.operand.start - theirs[0].operand.start
            )
        elif name := x.operand.name:
            is_changed = name not in self._unequal
        else:  # A buffer that both runs fill anew for each step holds their data.
            is_changed = changes == 1 or bool(changes and suspects)
        finding = Finding.CHANGED if is_changed else Finding.OUTSIDE
        return Root(finding, (x.at, y.at), x.operand, suspects if is_changed else ())

    def _part_ways(self, ours: list[int], theirs: list[int], otherwise: tuple[int, int]) -> None:
        """The runs made a tensor by different operations, so each is searched by itself."""
        first, second = self._flows
        i, j = _first_novel(first, second, ours), _first_novel(second, first, theirs)
        if i is None or j is None:
            at = otherwise if i is None and j is None else (i, j)
        elif first.operations[i].name == second.operations[j].name and (i, j) not in self._visited:
            self._waiting.append((i, j))
            return
        else:
            at = i, j
        self._roots.append(Root(Finding.OTHER_OPERATION, at))

    def _behind(self, root: Root) -> Root | None:
        """An extension, or Python itself, may only have passed on an earlier difference."""
        first, second = self._flows
        if (end := root.at[0]) is None or root.at[1] is None:
            return None
        if root.finding != Finding.UNWRITTEN:
            is_argument = first.operations[end].arguments != second.operations[root.at[1]].arguments
            if not (root.finding == Finding.OUTSIDE or is_argument):
                return None
            in_step = (at for at in reversed(range(end)) if first.steps[at] == first.steps[end])
            end = next(
                (at for at in in_step if _gives_python_news(first.operations[at], second)), 0
            )
        theirs = defaultdict[object, list[int]](list)
        for j, operation in enumerate(second.operations[: root.at[1]]):
            theirs[_given(operation)].append(j)
        for i, operation in enumerate(first.operations[:end]):
            if operation.random is None and _is_novel(operation.having(Role.WRITTEN), second):
                for j in theirs.get(_given(operation), ()):
                    if _is_novel(second.operations[j].having(Role.WRITTEN), first):
                        return Root(Finding.SAME_INPUTS, (i, j))
        return None


def _is_overwritten(read: Operand, operation: Operation) -> bool:
    """Any tensor of a kernel counts as read, though its output is in memory that is new."""
    written = (w for w in operation.having(Role.WRITTEN) if w[1:4] == read[1:4])
    is_kernel = operation.source in (Source.COMPILED, Source.TRITON)
    return is_kernel and not read.name and any(each.value != read.value for each in written)


def _may_differ(a: Operand, b: Operand) -> bool:
    return a.value != b.value or a.value == UNKNOWN or a.form != b.form


def _is_novel(operands: Iterable[Operand], other: Flow) -> bool:
    return any(each.value != UNKNOWN and each.value not in other.values for each in operands)


def _given(operation: Operation) -> object:
    read = tuple((each.form, each.value) for each in operation.having(Role.READ))
    return operation.name, operation.arguments, read


def _gives_python_news(operation: Operation, other: Flow) -> bool:
    """As `item()` does, of a value that the other run does not have."""
    is_read = operation.source == Source.DISPATCHER and not operation.having(Role.WRITTEN)
    return is_read and _is_novel(operation.operands, other)


def _taken(flow: Flow, other: Flow) -> dict[str, list[int]]:
    """Where each of the last step's tensors was taken, without the values that both runs have."""
    found, alike = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for at, operation in enumerate(flow.operations):
        if operation.source == Source.STEP and flow.steps[at] == flow.steps[-1]:
            is_shared = flow.signature(at) in other.signatures
            (alike if is_shared else found)[operation.name].append(at)
    return defaultdict(list, alike | found)  # The same values may come in another order.


def _first_novel(flow: Flow, other: Flow, starts: Sequence[int]) -> int | None:
    """The earliest operation behind these that gives a value which the other run never has."""

    def is_new(at: int) -> bool:
        written = flow.operations[at].having(Role.WRITTEN)
        is_late = any(each.value == UNKNOWN for each in written)
        return _is_novel(flow.operations[at].having(Role.READ) if is_late else written, other)

    found, waiting = set(), list(filter(is_new, starts))
    while waiting:
        if (at := waiting.pop()) not in found:
            found.add(at)
            reads = (read for read in flow.reads(at) if _is_novel([read.operand], other))
            waiting += filter(is_new, (write.at for read in reads for write in flow.sources(read)))
    return min(found, default=None)
