"""From the differences that a comparison finds to the changes that a user is told of."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from identity.graph.dependencies import facts
from identity.graph.dependencies.comparing import CLASS, Difference
from identity.graph.dependencies.facts import (
    ABSENT,
    GRAD,
    Contents,
    Filled,
    Form,
    Memory,
    Object,
    Part,
    Size,
    form_of,
)
from identity.graph.dependencies.owners import GROUPS, MODE, Owner, Role
from identity.graph.guard import values
from identity.graph.guard.changes import Cause, Change, to_memory
from identity.graph.memory.allocations import Usage
from identity.records import replace
from identity.text import some

_MODES = (MODE, (Part(MODE[0]),))


def change(difference: Difference, usage: Usage) -> Change | None:
    """None for a tensor that someone else checks."""
    owner, path, fact, now = difference
    subject, place = owner.subject(path), owner.line_that_set(path, now)
    if type(fact) is not Memory:
        return Change(Cause.VALUE, subject, _what(difference), place=place)
    what = "was removed" if now is ABSENT else _what(difference)
    if GRAD in path:
        what += ", so it is not the gradient that the graph uses"
    binding = usage.bindings.get(usage.first(fact.address, fact.end) or 0)
    if binding is None:
        return Change(Cause.TENSOR, subject, what, place=place)
    if binding.is_exempt:
        return None
    return replace(to_memory(Cause.TENSOR, subject, what, binding), place=place)


def advanced(difference: Difference) -> Change:
    what = f"{_what(difference)} during the capture, and no replay changes it again"
    return Change(Cause.VALUE, difference.owner.subject(difference.path), what)


def _what(difference: Difference) -> str:
    owner, path, fact, now = difference
    if type(fact) is Memory:
        return "was set to None" if now is None and GRAD in path else "was replaced"
    if path == (CLASS,):
        return f"{getattr(fact, '__name__', 'another')} -> {getattr(now, '__name__', now)}"
    if now is ABSENT:
        return "was removed"
    if fact is ABSENT:
        return f"was set to {_shown(now)!r:.60}"
    if type(fact) is Size and form_of(now) in (Form.DICT, Form.SEQUENCE):
        entries = "" if owner.role is Role.OPTIMIZER and path[0] == GROUPS else " entries"
        return f"{fact.entries} -> {len(now)}{entries}"  # type: ignore[arg-type]
    if type(fact) is Object and type(now).__name__ != fact.kind:
        return f"was replaced: {fact.kind} -> {'None' if now is None else type(now).__name__}"
    if type(fact) is Filled:
        return "was emptied"
    if type(fact) in (Object, Size):
        return "was replaced"
    before = fact.leaf if type(fact) is Contents else _shown(fact)
    is_rate = owner.role is Role.OPTIMIZER and path[-1] == "lr" and type(fact) is float
    hint = "; a float is baked in, use a tensor lr" if is_rate else ""
    return values.transition(before, _shown(now)) + hint


def _shown(value: Any) -> object:
    """No `repr` of the program's is called, since a tensor's waits for the device."""
    form = form_of(value)
    is_number = facts.is_number(value) if form is Form.TENSOR else isinstance(value, numpy.generic)
    if is_number or form is Form.CONTENTS:
        return facts.contents_of(value).leaf
    if form is Form.PLAIN:
        return values.leaf(value)
    return values.Leaf(type(value), None, f"a {type(value).__name__}")


def is_mode(difference: Difference) -> bool:
    return difference.path in _MODES and difference.owner.role is Role.MODULE


def modes(changed: Sequence[tuple[Owner, str | None]], owners: Sequence[Owner]) -> Iterator[Change]:
    """`model.eval()` is one change, and not one for each layer. Each owner comes with its line."""
    for root in dict.fromkeys(owner.root for owner, _ in changed):
        own = [(owner, line) for owner, line in changed if owner.root == root]
        first, place = own[0]
        was_training = next(first.facts[path] for path in _MODES if path in first.facts)
        what = "'train' -> 'eval'" if was_training else "'eval' -> 'train'"
        if len(own) < sum(o.root == root and any(p in o.facts for p in _MODES) for o in owners):
            what += f" in {some([owner.name or root for owner, _ in own], 3)}"
        yield Change(Cause.VALUE, f"{root} mode", what, place=place)
