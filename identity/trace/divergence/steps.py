"""The first step at which two traces' results differ.

Results are outputs, notes, gradients, and the parameters and buffers that did not differ from the
start. Inputs and random states that differ to no effect are only noted, and so is whatever only one
run has: that is how padding, memory that was never initialised and extra logging look.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from identity.trace.divergence.result import Column
from identity.trace.model import UNKNOWN, End, Key, Kind, Step

_BEFORE, _AFTER = 8, 40  # how many steps around the divergence are kept, to show how it spreads
_STATE = Kind.PARAMETER, Kind.BUFFER
_HARMLESS_DRAWS = 2  # A generator that differed in so many agreeing steps serves only for logging.

Pair = tuple[Step, Step]


class Parting(NamedTuple):
    steps: Pair
    before: Pair | None
    # All that differs and may matter, in the order seen. It is empty if nothing could be compared.
    keys: Sequence[Key]
    results: Sequence[Key]
    generators: Mapping[str, Pair]  # those that may be to blame, and where each first differed
    unequal: frozenset[str]  # the parameters and buffers that differed from the start


class Comparison:
    def __init__(self, first: Iterable[Step], second: Iterable[Step]) -> None:
        self.agreed = 0
        self.has_compared = False  # whether any result could be read in both
        self.parting: Parting | None = None
        self.left: tuple[Step | None, Step | None] = None, None  # the first steps with no partner
        self.gaps: dict[str, None] = {}
        self.idle: dict[Key, None] = {}  # those that differ to no effect, in the order seen
        self.generators: dict[str, Pair] = {}
        self._draws = Counter[str]()
        self._unequal: set[tuple[str, str]] = set()
        self._recent: deque[Pair] = deque(maxlen=_BEFORE)
        pairs = self._pairs(iter(first), iter(second))
        for pair in pairs:
            if parting := self._compare(pair):
                self.parting = parting
                break
            self.agreed += pair[0].end != End.EXIT
            self._recent.append(pair)
        shown = [*self._recent, *([self.parting.steps] if self.parting else ())]
        self.spread = [*map(_column, shown), *map(_column, islice(pairs, _AFTER))]
        self.spread = [column for column in self.spread if column.differs]

    def _pairs(self, first: Iterator[Step], second: Iterator[Step]) -> Iterator[Pair]:
        while True:
            a, b = next(first, None), next(second, None)
            if a is None or b is None or a.end != b.end:
                self.left = a, b
                return
            yield a, b

    def _compare(self, pair: Pair) -> Parting | None:
        a, b = pair
        self.gaps |= dict.fromkeys([*a.gaps, *b.gaps])
        before = self._recent[-1] if self._recent else None
        unequal = {
            name for name in {*a.random, *b.random} if a.random.get(name) != b.random.get(name)
        }
        self.generators = {name: self.generators.get(name, pair) for name in sorted(unequal)}
        is_alike = [each.values for each in a.tensors] == [each.values for each in b.tensors]
        if is_alike and self.has_compared and not self._unequal:
            self._count_draws(pair, before)
            return None
        differs = _column(pair).differs
        keys, results = (_as_they_parted(some, pair) for some in self._sort_out(differs))
        if any(key.kind not in (Kind.INITIAL, Kind.INPUT) for key in differs):
            self.has_compared = True
        elif is_alike:
            self.has_compared |= _has_results(a)
        elif a.end != End.EXIT and _has_results(a) and _has_results(b):
            return Parting(pair, before, (), (), {}, frozenset())
        if results:
            names = frozenset(name for _, name in self._unequal)
            return Parting(pair, before, keys, results, self._suspects(pair), names)
        self.idle |= dict.fromkeys(keys)
        if not any(key.kind == Kind.INPUT for key in keys):
            self._count_draws(pair, before)
        return None

    def _sort_out(self, differs: Mapping[Key, bool]) -> tuple[list[Key], list[Key]]:
        keys, results = [], []
        for key, is_different in differs.items():
            name = key.owner, key.name
            if not is_different:
                if key.kind in _STATE:  # A checkpoint may have been loaded since.
                    self._unequal.discard(name)
            elif key.kind == Kind.INITIAL:
                self._unequal.add(name)
                keys.append(key)
            elif key.kind == Kind.INPUT:
                keys += [] if key in self.idle else [key]
            elif (
                key.kind not in _STATE
                or name not in self._unequal
                or key._replace(kind=Kind.GRADIENT) in differs
            ):
                keys.append(key)
                results.append(key)
        return keys, results

    def _count_draws(self, pair: Pair, before: Pair | None) -> None:
        self._draws.update(name for name in self.generators if before and _drew(name, pair, before))

    def _suspects(self, pair: Pair) -> dict[str, Pair]:
        """A loader may draw one step ahead. Step 0 is no sign of that, since imports draw too."""
        last: list[Any] = [*islice(reversed(self._recent), 2), None, None]
        return {
            name: first
            for name, first in self.generators.items()
            if self._draws[name] < _HARMLESS_DRAWS
            and (_drew(name, pair, last[0]) or (last[1] and _drew(name, last[0], last[1])))
        }


def _drew(generator: str, pair: Pair, before: Pair | None) -> bool:
    earlier = [step.random.get(generator) for step in before] if before else [None, None]
    return earlier != [step.random.get(generator) for step in pair]


def _as_they_parted(keys: Sequence[Key], pair: Pair) -> list[Key]:
    """A tensor may be taken several times in a step, and differ only the last time."""
    theirs = {(row.key, value) for row, value in pair[1].items()} if keys else set()
    novel = (row.key for row, value in pair[0].items() if (row.key, value) not in theirs)
    order = {key: at for at, key in enumerate(dict.fromkeys(novel))}
    return sorted(keys, key=lambda key: order.get(key, -1))


def _has_results(step: Step) -> bool:
    return any(value and row.key.kind == Kind.OUTPUT for row, value in step.items())


def _column(pair: Pair) -> Column:
    first, second = map(_by_key, pair)
    differs = {key: _differ(values, second[key]) for key, values in first.items() if key in second}
    return Column(pair[0].number, differs)


def _by_key(step: Step) -> dict[Key, list[int]]:
    found = defaultdict[Key, list[int]](list)
    for row, value in step.items():
        if value != UNKNOWN:
            found[row.key].append(value)
    return found


def _differ(first: list[int], second: list[int]) -> bool:
    """One run may call a model more often, if it has all of the other's values in order."""
    fewer, more = sorted([first, second], key=len)
    rest = iter(more)
    return not all(value in rest for value in fewer)
