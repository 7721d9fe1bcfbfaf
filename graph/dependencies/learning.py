"""Which of the things that a capture read its graph depends on."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from identity import torch_internals
from identity.findings import Finding
from identity.graph.dependencies import naming, reporting, training
from identity.graph.dependencies.comparing import Comparison, Difference
from identity.graph.dependencies.facts import (
    ABSENT,
    GRAD,
    Memory,
    Part,
    Path,
    Size,
    state_of,
)
from identity.graph.dependencies.owners import MODE, Owner, Role
from identity.graph.dependencies.reads import Reads
from identity.graph.guard.changes import Change
from identity.graph.memory.allocations import Usage
from identity.graph.memory.torch import gradient_of


class Learnt(NamedTuple):
    owners: list[Owner]  # with only the facts that the graph depends on
    advanced: list[tuple[Owner, Change]]  # what the code changed on the host, as no replay will
    gradients: list[tuple[Owner, Path]]  # the parameters whose gradients the graph allocated
    unreadable: list[Finding]


class Learning:
    """Make one as a capture begins. Call `stop` as it ends, and `finish` once its graph is read."""

    def __init__(self, met: Callable[[Any], object]) -> None:
        """`met` is given each tensor that is read, while it is sure to be alive."""
        self._reads = Reads(met)
        self._links: naming.Links = {}
        self.close = self._reads.close

    def stop(self, watched: Sequence[tuple[str, Any]], search: naming.Search) -> dict[int, str]:
        """Gives the names of the tensors that were read, by their addresses."""
        reads = self._reads
        reads.stop()
        roots = {reads.take(value): name for name, value in watched}
        for owner in reads.owners:
            if owner.has_run:
                try:
                    reads.take(owner.reference())
                except Exception as error:
                    self._give_up(owner, error)
        self._links = naming.links(owners := reads.owners)
        naming.name_all(self._links, roots, search)
        with torch_internals.tensors().without_overrides():
            for owner in owners:
                if owner.is_watched and owner.has_run and owner.role is Role.MODULE:
                    _note_mode(owner)
                for path, parameter in naming.parameters(owner):
                    if (gradient := gradient_of(parameter)) is not None:
                        reads.describer(owner).describe_memory((*path, GRAD), gradient)
        self.close()
        return {
            fact.address: owner.subject(path)
            for owner in reversed(owners)
            for path, fact in owner.facts.items()
            if type(fact) is Memory
        }

    def finish(self, usage: Usage) -> Learnt:
        owners = list(self._links)
        advanced: list[tuple[Owner, Change]] = []
        for owner in owners:
            owner.facts = {
                path: fact
                for path, fact in owner.facts.items()
                if type(fact) is not Memory or _is_used(fact, usage)
            }
            if owner.role is Role.OPTIMIZER:
                if change := training.created_state(owner):
                    advanced.append((owner, change))
                training.narrow_optimizer(owner)
        gradients = training.narrow_gradients(owners, usage)
        owners = _used(self._links)
        for owner in owners:
            try:
                advanced += [(owner, change) for change in _settle(owner)]
            except Exception as error:
                self._give_up(owner, error)
        _narrow_arguments(self._links)
        unreadable = [
            Finding("graph-opaque-value", f"reading {name} raised {error}, so it is not guarded")
            for name, error in self._reads.unreadable.items()
        ]
        return Learnt([owner for owner in owners if owner.facts], advanced, gradients, unreadable)

    def _give_up(self, owner: Owner, error: Exception) -> None:
        """The program's objects may do anything when they are read, and the capture must go on."""
        name = owner.name or type(owner.reference()).__name__
        self._reads.unreadable[name] = type(error).__name__
        owner.facts.clear()


def _note_mode(owner: Owner) -> None:
    """A watched module's mode counts once it has run, whether or not it was read."""
    module: Any = owner.reference()
    path = MODE if MODE[0] in state_of(module) else (Part(MODE[0]),)
    owner.facts.setdefault(path, getattr(module, MODE[0], ABSENT))


def _is_used(memory: Memory, usage: Usage) -> bool:
    return memory.address in usage.bindings or usage.first(memory.address, memory.end) is not None


def _used(links: naming.Links) -> list[Owner]:
    """Leaves out what was only passed on the way, as `parameters()` passes every module."""
    owners, holders = list(links), defaultdict[Owner, list[Owner]](list)
    for owner in owners:
        for held in links[owner].values():
            holders[held].append(owner)
    needed = (
        owner
        for owner in owners
        if (owner.was_consulted if owner.role is Role.MODULE else owner.facts)
        or Memory in map(type, owner.facts.values())
    )
    used = _reached(needed, holders.__getitem__)
    for owner in used:
        for path in owner.provisional.intersection(links[owner]):
            if links[owner][path] not in used:
                owner.facts.pop(path, None)
                if path[:1] in owner.provisional:  # So the code did not need all of them.
                    owner.facts.pop(path[:1], None)
        owner.provisional.clear()
    return [owner for owner in owners if owner in used]


def _narrow_arguments(links: naming.Links) -> None:
    """An object that no module holds is made for one call, and may change for the next."""
    lasting = (owner for owner in links if owner.role is not Role.OBJECT)
    for owner in links.keys() - _reached(lasting, lambda holder: links[holder].values()):
        owner.facts = {path: fact for path, fact in owner.facts.items() if type(fact) is Memory}


def _reached(starts: Iterable[Owner], beside: Callable[[Owner], Iterable[Owner]]) -> set[Owner]:
    found = set(queue := list(starts))
    for owner in queue:
        queue += (new := [other for other in beside(owner) if other not in found])
        found.update(new)
    return found


def _settle(owner: Owner) -> Iterator[Change]:
    """Drops the facts that the captured code itself made untrue, and gives those that matter."""
    differences = list(Comparison().differences(owner))
    for difference in differences:
        owner.facts.pop(difference.path, None)
        if not _is_setting_up(difference):
            yield reporting.advanced(difference)


def _is_setting_up(difference: Difference) -> bool:
    """Whether the code filled a cache, or put a parameter in place, as it need do only once."""
    owner, path, before, _ = difference
    if owner.role is Role.OPTIMIZER:
        return False
    if owner.role is Role.MODULE and path[0] == owner.registries[1]:
        return True
    if before is ABSENT and len(path) == 1:  # It began with its class's value, if there is one.
        before = inspect.getattr_static(owner.kind(), str(path[0]), None)
    return before is None or before is ABSENT or (type(before) is Size and before.is_dict)
