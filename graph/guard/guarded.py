"""The base class of every guarded graph."""

import contextlib
from collections.abc import Iterator

from identity.errors import CaptureError
from identity.findings import Finding
from identity.graph.guard.changes import Change
from identity.graph.guard.guard import Guard
from identity.graph.launches import LaunchSet
from identity.graph.memory.allocations import Binding

# For each capture under way: the graphs that were dropped during it.
_postponed: list[list[object]] = []


@contextlib.contextmanager
def keeping_graphs() -> Iterator[None]:
    """Put off destroying guarded graphs, since doing that breaks a capture that is under way.

    This is common: `with capture() as graph` in a loop drops the previous graph at that moment.
    """
    _postponed.append([])
    try:
        yield
    finally:
        dead = _postponed.pop()
        if _postponed:  # Another thread is still capturing.
            _postponed[0] += dead


class Guarded:
    """What every guarded graph offers, whichever framework launches it."""

    _guard: Guard | None = None

    def __del__(self, postponed: list[list[object]] = _postponed) -> None:
        for dropped in postponed[:1]:
            dropped.append(self)
        # PyTorch's CUDAGraph has a finaliser from 2.13 on.
        if finalise := getattr(super(), "__del__", None):
            finalise()

    @property
    def guard(self) -> Guard:
        if self._guard is None:
            raise CaptureError("the graph holds no capture: it has not ended, failed, or was reset")
        return self._guard

    @property
    def launches(self) -> LaunchSet:
        return self.guard.launches

    @property
    def bindings(self) -> tuple[Binding, ...]:
        """The allocations that the graph uses."""
        return self.guard.bindings

    @property
    def unbound(self) -> tuple[Finding, ...]:
        """The memory and the nodes that the guard cannot vouch for."""
        return self.guard.unbound

    def check(self) -> None:
        """Raises StaleGraphError if anything that the graph baked in has changed."""
        if (self._guard or self.guard).changes():
            self.guard.check()

    def changes(self) -> tuple[Change, ...]:
        """The changes that `check` would raise."""
        return (self._guard or self.guard).changes()

    def rebind(self) -> None:
        """Accept memory that was mapped again, on purpose, at the same address."""
        self.guard.rebind()
