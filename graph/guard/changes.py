"""What changed since a capture, and how that is told."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from identity.errors import StaleGraphError
from identity.graph.launches import brief
from identity.graph.memory.allocations import Binding
from identity.records import label, record
from identity.text import abridged, count

_SHOWN = 10  # A reloaded model changes hundreds of things. The error's `changes` has them all.


class Cause(enum.StrEnum):
    MEMORY = "memory"
    TENSOR = "tensor"  # a watched object holds another tensor than it did
    VALUE = "value"
    POLICY = "policy"
    CODE = "code"
    CONTEXT = "context"
    STREAM = "stream"


_REMEDIES = {
    Cause.MEMORY: "keep what the graph uses alive, and at its size",
    Cause.TENSOR: "update tensors in place with copy_()",
    Cause.VALUE: "put the value back",
    Cause.POLICY: "put the setting back",
    Cause.CODE: "give a kernel that is a variant, not an edit, a name= of its own",
    Cause.CONTEXT: "make the captured device and context current",
    Cause.STREAM: "replay on the capture stream",
}


@record("identity.graph-change")
class Change:
    cause: Cause
    subject: str = label()
    what: str
    launches: tuple[str, ...] = ()  # the name of each node that uses the subject
    certain: bool = True  # False if its address was only seen inside opaque arguments

    def __str__(self) -> str:
        return f"{self.subject} {self.detail}"

    @property
    def detail(self) -> str:
        if not self.launches:
            return self.what
        first = brief(self.launches[0])
        if len(self.launches) == 1:
            verb = "uses it" if self.certain else "holds its address"
            return f"{self.what}; 1 launch {verb}, {first}"
        verb = "use it" if self.certain else "hold its address"
        return f"{self.what}; {len(self.launches)} launches {verb}, first {first}"


def to_memory(cause: Cause, subject: str | None, what: str, binding: Binding) -> Change:
    allocation = binding.allocation
    subject = subject or f"{allocation.kind} of {allocation.size} bytes at {allocation.start:#x}"
    return Change(cause, subject, what, tuple(binding.users.values()), binding.certain)


class Monitor(NamedTuple):
    """One kind of change. `changes` may be slow: it runs only after a reader's result changed."""

    readers: Sequence[Callable[[], object]]
    changes: Callable[[], Iterable[Change]]


def error(changes: tuple[Change, ...], place: str) -> StaleGraphError:
    width = max(len(change.subject) for change in changes[:_SHOWN])
    rows = [f"{change.subject:{width}}  {change.detail}" for change in changes]
    things = count(len(changes), "thing")
    lines = [f"the graph cannot be replayed: {things} changed since capture ({place})"]
    lines += [f"  {row}" for row in abridged(rows, _SHOWN)]
    remedies = dict.fromkeys(_REMEDIES[change.cause] for change in changes)
    lines.append(f"Capture again, or {'; '.join(remedies)}.")
    return StaleGraphError("\n".join(lines), changes)
