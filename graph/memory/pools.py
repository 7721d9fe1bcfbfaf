"""Graphs that share a pool: which of them made a block, and which has written over it. No I/O.

A graph writes all that it allocated during its capture. What is still allocated at the end is an
output, which later graphs may read. They then depend on the order of replays.
"""

import bisect
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import attrs

Span = tuple[int, int]  # from an address to the one after the last

Addresses = dict[int, bool]  # each with whether it is certain to be a pointer

tick = itertools.count(1).__next__
_lock = threading.RLock()
_start = attrgetter("start")


class Spans:
    def __init__(self, spans: Iterable[Span]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(spans):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)

    def overlap(self, start: int, end: int) -> bool:
        at = bisect.bisect_left(self._starts, end)
        return at > 0 and self._ends[at - 1] > start


class Trace(NamedTuple):
    """What the allocator did in a pool during one capture."""

    allocated: Sequence[Span]
    alive: frozenset[int]  # where each block begins that is allocated at the end
    consumed: frozenset[int]  # where each began that was there before, and was freed


@attrs.define(eq=False)
class Output:
    start: int
    end: int
    maker: "Tenant"
    is_reused: bool = False  # It was freed, and a later capture was given its memory.


class Pool:
    def __init__(self) -> None:
        self.outputs: list[Output] = []  # by address, and only those that are not reused
        self.replayed: dict[Tenant, None] = {}  # in the order of their replays, once `is_read`
        self.is_read = False  # whether any graph has an input in it
        self.sweep_at = 64

    def keep_order(self) -> None:
        """Most pools never have a reader, and their replays need only note the time."""
        if not self.is_read:
            self.is_read = True
            self.replayed = dict.fromkeys(sorted(self.replayed, key=lambda tenant: tenant.tick))

    def output_at(self, address: int) -> Output | None:
        at = bisect.bisect(self.outputs, address, key=_start)
        return self.outputs[at - 1] if at and address < self.outputs[at - 1].end else None

    def give_out(self, start: int, end: int) -> None:
        last = first = bisect.bisect_left(self.outputs, end, key=_start)
        while first and self.outputs[first - 1].end > start:
            first -= 1
            self.outputs[first].is_reused = True
        del self.outputs[first:last]


_pools: weakref.WeakValueDictionary[object, Pool] = weakref.WeakValueDictionary()


class Tenant:
    """One graph in its pool. It outlives the graph while another depends on what that did."""

    def __init__(
        self,
        key: object,
        trace: Trace,
        own: Addresses,
        foreign: dict[object, Addresses],
        place: str,
    ) -> None:
        """`own` is what the graph uses in its pool, and `foreign` what it uses in each other."""
        self.place, self.is_alive = place, True
        self.writes = Spans(trace.allocated)
        self.tick = 0  # when it was last replayed
        self.nodes: tuple[int, ...] = ()  # autograd's newest at the last two forward replays
        self.inputs: dict[Tenant, list[Output]] = {}  # by their makers
        self.consumes: set[Tenant] = set()  # Their outputs may be inputs; its capture freed them.
        self._checked = 0  # Replays before this have been looked at.
        self._spoilt: dict[Output, tuple[int, Tenant]] = {}  # when each was last overwritten
        with _lock:
            self.pool = pool = _pools.setdefault(key, Pool())
            for output in dict.fromkeys(self._read(trace, own, foreign)):
                self.inputs.setdefault(output.maker, []).append(output)
            if not pool.is_read:
                pool.replayed[self] = None
            for maker in self.consumes.union(self.inputs):
                maker.pool.keep_order()
            # The last block to begin at an address is the one that may still be there.
            blocks = dict(trace.allocated)
            for start, end in set(trace.allocated) if pool.outputs else ():
                pool.give_out(start, end)
            for start in trace.alive.intersection(blocks):
                bisect.insort(pool.outputs, Output(start, blocks[start], self), key=_start)
            if len(pool.replayed) >= pool.sweep_at:
                pool.replayed = {tenant: None for tenant in pool.replayed if tenant.is_alive}
                pool.sweep_at = max(64, 2 * len(pool.replayed))

    def _read(
        self, trace: Trace, own: Addresses, foreign: dict[object, Addresses]
    ) -> Iterator[Output]:
        for address, is_certain in own.items() if self.pool.outputs else ():
            if output := self.pool.output_at(address):
                if output.start in trace.consumed:
                    self.consumes.add(output.maker)
                # Padding may still have the address of a block that is long gone.
                is_there = output.start in trace.alive or output.start in trace.consumed
                if (is_certain or is_there) and not self.writes.overlap(output.start, output.end):
                    yield output
        for key, addresses in foreign.items():
            pool = _pools.get(key) or Pool()  # The capture of its graphs was not traced.
            for address, is_certain in addresses.items():
                output = pool.output_at(address)
                if output and (is_certain or address == output.start):
                    yield output

    def end(self) -> None:
        """The graph is gone. What it read is let go, so that the dead form no chain."""
        self.is_alive = False
        self.inputs, self.consumes, self._spoilt = {}, set(), {}

    def replayed(self, node: int | None) -> None:
        """`node` is autograd's newest, or None if the replay is part of a backward pass."""
        with _lock:
            self.tick = tick()
            self.pool.replayed.pop(self, None)
            self.pool.replayed[self] = None
        self.nodes = () if node is None else (*self.nodes[-1:], node)

    def overwritten(self) -> list[tuple[Output, "Tenant"]]:
        """Each input that a graph has written over since its maker's replay, and that graph."""
        with _lock:
            for maker, outputs in self.inputs.items():
                since = max(maker.tick, self._checked)
                for other in reversed(maker.pool.replayed):
                    if other.tick <= since:
                        break
                    for output in outputs:
                        if other.writes.overlap(output.start, output.end):
                            last = max(other.tick, self._spoilt.get(output, (0,))[0])
                            self._spoilt[output] = last, other
            self._checked = tick()
            spoilt = self._spoilt.items()
            return [(output, other) for output, (last, other) in spoilt if last > output.maker.tick]

    def replayed_twice_since(self, node: int) -> list["Tenant"]:
        """The makers that ran again after the forward pass that made this node of autograd's."""
        makers = self.consumes.union(self.inputs)
        return [maker for maker in makers if len(maker.nodes) == 2 and maker.nodes[0] >= node]
