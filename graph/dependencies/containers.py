"""Taking down as much of a dict, a list or a module's children as the code uses."""

import sys
from collections.abc import Hashable, Iterable
from types import FrameType
from typing import Any

import torch

from identity import frames
from identity.graph.dependencies import bytecode
from identity.graph.dependencies.bytecode import UNKNOWN, Access, Use
from identity.graph.dependencies.facts import (
    ABSENT,
    MOST_ENTRIES,
    Describer,
    Filled,
    Form,
    Part,
    Path,
    Size,
    fields_of,
    form_of,
    parts_of,
    step_for,
)
from identity.graph.dependencies.owners import Owner

_CONTAINERS = (Form.DICT, Form.SEQUENCE, Form.FIELDS)
_TORCHS_CONTAINERS = vars(sys.modules[torch.nn.ModuleList.__module__])


class Notes:
    """What is kept of an owner only while the capture lasts."""

    __slots__ = ("describer", "is_taken", "keyed", "owner", "reference", "settled", "written")

    def __init__(self, owner: Owner, describer: Describer, reference: object) -> None:
        self.owner, self.describer = owner, describer
        self.reference = reference  # Its callback drops these notes when the object dies.
        self.settled: set[str] = set()  # A further read of these adds nothing.
        self.written: set[Path] = set()  # entries of its dicts
        self.keyed: set[str] = set()  # dicts that were read or written by a computed key
        self.is_taken = False


def read(notes: Notes, name: str, held: Any, frame: FrameType) -> None:
    """`frame` is loading the attribute of this name, which has this value."""
    access = bytecode.access(frame, name) if form_of(held) in _CONTAINERS else None
    if not (access and _read_part(notes, name, held, access)):
        notes.settled.add(name)
        notes.owner.provisional.discard((name,))
        if not any(path[0] == name for path in notes.written):
            notes.describer.describe((name,), held)


def _read_part(notes: Notes, name: str, held: Any, access: Access) -> bool:
    """False if all of it may be used."""
    form, (use, key) = form_of(held), access
    entries: Iterable[tuple[Hashable, object]] = ()
    if form is Form.FIELDS:
        if use is not Use.ATTRIBUTE or key not in fields_of(held):
            return False
        entries = [(Part(key), getattr(held, key, ABSENT))]
    elif use is Use.TEST and held:
        notes.owner.facts.setdefault((name,), Filled())
    elif form is not Form.DICT or use in (Use.TEST, Use.ATTRIBUTE):
        return False
    elif key is UNKNOWN or not isinstance(key, Hashable):
        entries = _any_entry(notes, name, held, use)
    elif use is Use.WRITE:
        notes.written.add((name, step_for(key)))
    else:
        entries = [(step_for(key), dict.get(held, key, ABSENT))]
    for step, value in entries:
        if (name, step) not in notes.written:
            notes.describer.describe((name, step), value)
    return True


def _any_entry(notes: Notes, name: str, held: Any, use: Use) -> Iterable[tuple[Hashable, object]]:
    """A new entry matters only if the code sought one and did not then read or write it."""
    owner = notes.owner
    if use is Use.SEARCH and name not in notes.keyed:
        if (name,) not in owner.facts:
            owner.provisional.add((name,))
            owner.facts[name,] = Size(len(held), is_dict=True)
    elif use is not Use.SEARCH:
        notes.keyed.add(name)
        if (name,) in owner.provisional:
            owner.facts.pop((name,), None)
    entries = () if use is Use.WRITE or len(held) > MOST_ENTRIES else parts_of(held, Form.DICT)
    owner.provisional.update((name, step) for step, _ in entries if (name, step) not in owner.facts)
    return entries


def read_children(notes: Notes, name: str, children: Any, frame: FrameType) -> None:
    """`frame` is loading a module's dict of submodules, which has this name."""
    owner, access = notes.owner, bytecode.access(frame, name)
    is_keyed = access and access.use in (Use.READ, Use.SEARCH)
    if access and is_keyed and type(access.key) is str and issubclass(type(children), dict):
        owner.was_consulted = True
        read_child(notes, (name, access.key), dict.get(children, access.key, ABSENT))
        return
    list_children(notes, name, children)
    if not is_keyed and _needs_all(frame):
        owner.facts.setdefault((name,), Size(len(children), is_dict=True))
        if frame.f_globals is _TORCHS_CONTAINERS:
            owner.was_consulted = True
            owner.provisional.discard((name,))
            notes.settled.add(name)
        else:  # `children()` serves to run them, but also to set their mode.
            owner.provisional.add((name,))


def read_child(notes: Notes, path: Path, child: object) -> None:
    notes.owner.provisional.discard(path)
    notes.describer.describe(path, child)


def list_children(notes: Notes, name: str, children: Any) -> None:
    """Each counts only if the graph turns out to use it."""
    for key, child in children.items():
        if child is not None and (path := (name, key)) not in notes.owner.facts:
            notes.owner.provisional.add(path)
            notes.describer.describe(path, child)


def _needs_all(frame: FrameType) -> bool:
    """Whether another child could change what the code does, which is going through them."""
    method, caller = frame.f_code.co_name, frame.f_back
    # Other than for a loop, the keys are taken to test for the one that is wanted.
    if method == "keys":
        return bool(caller and bytecode.loops_over_result(caller))
    # Indexing checks the length, which matters only to an index from the end.
    inner: FrameType | None = frame
    while inner and inner.f_globals is _TORCHS_CONTAINERS:
        if type(index := frames.variables(inner, only=["idx"]).get("idx")) is int:
            return index < 0
        inner = inner.f_back
    return method != "named_modules"
