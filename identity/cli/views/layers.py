"""A model's tensors by layer, in the model's order, grouped until they fit a number of rows."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from math import ceil
from typing import NamedTuple

from identity.trace.model import Key, Kind

Path = tuple[str, ...]  # the class of the outermost module, and then a module's path in it

# Initial values are recorded in the model's order, so they are the best evidence of it. Parameters
# and gradients come in the optimizer's order, and local gradients in that of the backward pass.
_EVIDENCE = Kind.INITIAL, Kind.PARAMETER, Kind.GRADIENT, Kind.BUFFER, Kind.LOCAL_GRADIENT
# Fewer rows than this say too little, so the next level is shown instead, with neighbours joined.
_FEWEST = 12


class Layer(NamedTuple):
    """One module, a module with all that is in it, or a range of neighbouring modules."""

    path: Path
    keys: Sequence[Key]
    is_subtree: bool = False
    last: str | None = None  # of a range, the name of the sibling that ends it


def path_of(key: Key) -> Path:
    return key.owner, *key.name.split(".")[:-1]


def by_module(keys: Iterable[Key], extra: Path | None) -> dict[Path, list[Key]]:
    """In the model's order. The module `extra` has an entry even if it has no tensor."""
    modules: dict[Path, list[Key]] = {}
    for key in sorted(keys, key=lambda key: _EVIDENCE.index(key.kind)):
        modules.setdefault(path_of(key), []).append(key)
    if extra:
        modules.setdefault(extra, [])
    children: dict[Path, dict[str, None]] = {}
    for path in modules:
        for depth, name in enumerate(path):
            children.setdefault(path[:depth], {})[name] = None
    places: dict[Path, int] = {}
    for parent, names in children.items():
        # A container's numbers give its order, even if an optimizer's groups have mixed it up.
        is_numbered = all(name.isdecimal() for name in names)
        ordered = sorted(names, key=lambda name: (len(name), name)) if is_numbered else names
        places |= {(*parent, name): place for place, name in enumerate(ordered)}
    order = sorted(modules, key=lambda path: [places[path[: n + 1]] for n in range(len(path))])
    return {path: modules[path] for path in order}


def grouped(modules: Mapping[Path, Sequence[Key]], most: int, focus: Path = ()) -> list[Layer]:
    """At the deepest level that fits in `most` rows. The module `focus` keeps its own row."""
    depth, deepest = 1, max(map(len, modules), default=1)
    while depth < deepest and len(_cut(modules, depth + 1, focus)) <= most:
        depth += 1
    if depth < deepest and len(_cut(modules, depth, ())) < _FEWEST:
        depth += 1
    layers = _cut(modules, depth, focus)
    for each in range(most, 0, -1):
        if len(joined := _join(layers, each, focus)) <= most:
            break
    return joined


def _cut(modules: Mapping[Path, Sequence[Key]], depth: int, focus: Path) -> list[Layer]:
    """The modules that enclose `focus` are opened, whatever their depth."""

    def shown(path: Path) -> Path:
        shared = sum(path[: n + 1] == focus[: n + 1] for n in range(len(focus)))
        return path[: max(depth, shared + 1)]

    layers = []
    for path, group in groupby(modules, shown):
        members = list(group)
        keys = [key for member in members for key in modules[member]]
        layers.append(Layer(path, keys, is_subtree=members != [path]))
    return layers


def _join(layers: Sequence[Layer], most: int, focus: Path) -> list[Layer]:
    """Each run of siblings is joined into `most` ranges or fewer."""
    joined = []
    for _, group in groupby(layers, lambda layer: (layer.path[:-1], layer.path == focus)):
        siblings = list(group)
        size = ceil(len(siblings) / most)
        for at in range(0, len(siblings), size):
            first, *rest = members = siblings[at : at + size]
            keys = [key for member in members for key in member.keys]
            is_subtree = any(member.is_subtree for member in members)
            joined.append(Layer(first.path, keys, is_subtree, rest[-1].path[-1] if rest else None))
    return joined
