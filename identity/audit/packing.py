"""Launch sets as numbered parts, so that what repeats is stored once and digested once.

A server captures one model at many batch sizes. Its nodes are nearly all different, but they are
made of few different parts:

    node   = base | kernel spot argument*     the numbers of its parts, with spaces between
    base   = a node that is not a kernel
    kernel = a kernel's launch, with no `after`, `grid` or `arguments`
    spot   = its `after` and `grid`
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from identity.cuda.nodes import Dim3
from identity.errors import InputError
from identity.graph.launches import Argument, KernelLaunch, LaunchSet, Node
from identity.records import digest, from_json, record, to_json
from identity.records.declaration import roles

_REMEMBERED = 1 << 16
_OF_KERNEL = [name for name in roles(KernelLaunch) if name not in ("after", "grid", "arguments")]
_kernel_fields, _argument_fields = attrgetter(*_OF_KERNEL), attrgetter(*roles(Argument))


@record("identity.launch.spot")
class _Spot:
    after: tuple[int, ...]
    grid: Dim3


class Part(NamedTuple):
    text: str  # its JSON form
    digest: str


def split(node: Node) -> list[Part]:
    if not isinstance(node, KernelLaunch):
        return [_part(node)]
    # To a cache, 1 equals 1.0 and 0.0 equals -0.0, so the value's text is part of the key.
    arguments = [_argument(_argument_fields(a), repr(a.value)) for a in node.arguments]
    return [_kernel(_kernel_fields(node)), _spot(node.after, node.grid), *arguments]


def digest_of(nodes: Iterable[Sequence[Part]]) -> str:
    """Equal for two launch sets exactly if their own digests are, and far quicker to work out."""
    lines = (" ".join([part.digest for part in parts]) for parts in nodes)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _part(value: object) -> Part:
    return Part(json.dumps(to_json(value)), digest(value))


@lru_cache(_REMEMBERED)
def _kernel(values: tuple[Any, ...]) -> Part:
    fields = dict(zip(_OF_KERNEL, values, strict=True))
    return _part(KernelLaunch(**fields, after=(), grid=(0, 0, 0), arguments=()))


@lru_cache(_REMEMBERED)
def _spot(after: tuple[int, ...], grid: Dim3) -> Part:
    return _part(_Spot(after, grid))


@lru_cache(_REMEMBERED)
def _argument(values: tuple[Any, ...], _: str) -> Part:
    return _part(Argument(*values))


class Packer:
    """Numbers the parts of any number of launch sets."""

    def __init__(self) -> None:
        self._numbers: dict[str, str] = {}

    def pack(self, nodes: Iterable[Sequence[Part]]) -> list[str]:
        numbers = self._numbers
        return [
            " ".join([numbers.get(text) or self._add(text) for text, _ in parts]) for parts in nodes
        ]

    def _add(self, text: str) -> str:
        return self._numbers.setdefault(text, str(len(self._numbers)))

    def parts(self) -> list[Any]:
        return list(map(json.loads, self._numbers))


class Unpacker:
    def __init__(self, parts: Sequence[Any]) -> None:
        def decoder(kind: Any) -> Any:
            return cache(lambda number: from_json(kind, parts[int(number)]))

        kernel = decoder(KernelLaunch)
        self._kernel = cache(
            lambda number: dict(zip(_OF_KERNEL, _kernel_fields(kernel(number)), strict=True))
        )
        self._spot, self._argument = decoder(_Spot), decoder(Argument)
        self._base = cache(lambda n: from_json(LaunchSet, {"nodes": [parts[int(n)]]}).nodes[0])

    def unpack(self, nodes: Sequence[str]) -> LaunchSet:
        """Raises InputError if a node is not made of the parts."""
        try:
            return LaunchSet(tuple(self._node(*node.split()) for node in nodes))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"a graph does not fit the report's parts: {error}") from None

    def _node(self, first: str, second: str | None = None, *others: str) -> Any:
        if second is None:
            return self._base(first)
        spot, arguments = self._spot(second), tuple(map(self._argument, others))
        return KernelLaunch(
            **self._kernel(first), after=spot.after, grid=spot.grid, arguments=arguments
        )
