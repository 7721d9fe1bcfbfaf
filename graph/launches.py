"""The launch set: what a graph does, with no address and no padding in it."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from identity.artifacts import ArtifactIdentity, Code, Kind
from identity.cuda.nodes import Dim3
from identity.errors import InputError
from identity.policies.routes import Route
from identity.records import (
    Difference,
    diff,
    digest,
    from_json,
    incidental,
    label,
    or_unknown,
    record,
    replace,
    to_json,
)

FORMAT, VERSION = "identity.launch-set", 1

# Allocations are numbered "#0", "#1" in the order of first use. These three are not:
NULL = "null"
POOL = "pool"  # memory that graphs own; where in it a value lies depends on earlier captures
UNBOUND = "unbound"  # an address that no known allocation holds


@record("identity.pointer")
class Pointer:
    allocation: str
    offset: int = 0
    name: str | None = incidental(default=None)  # such as "encoder.layers.3.linear1.weight"


@record("identity.argument")
class Argument:
    """One parameter. If it has neither value nor pointers, it is opaque and was not compared."""

    offset: int
    size: int
    value: int | float | None = None
    pointers: tuple[Pointer, ...] = ()

    @property
    def compared(self) -> bool:
        return self.value is not None or bool(self.pointers)


# Every node has a `name` for people, and `after`: how many places before it in the launch set
# each node stands that it waits for. Unlike positions, these survive an insertion elsewhere.


@record("identity.launch.kernel")
class KernelLaunch:
    name: str = incidental()  # demanglers differ
    symbol: str = label()
    after: tuple[int, ...]
    grid: Dim3
    block: Dim3
    cluster: Dim3 | None
    shared_memory: int
    arguments: tuple[Argument, ...]
    code: Code | None = or_unknown()
    route: Route | None = None


@record("identity.launch.transfer")
class Transfer:
    """A copy or a memset. `extent` is in bytes, rows and layers."""

    name: str = label()
    after: tuple[int, ...]
    extent: Dim3
    pitches: tuple[int, ...]  # between rows and layers, of the target and then the source
    target: Pointer
    source: Pointer | None  # None for a memset
    pattern: bytes | None  # None for a copy


@record("identity.launch.child")
class Child:
    name: str = label()
    after: tuple[int, ...]
    nodes: "tuple[Node, ...]"


@record("identity.launch.other")
class Other:
    """An allocation, a free, a join, or, if `opaque`, a node that cannot be seen into."""

    name: str = label()
    after: tuple[int, ...]
    opaque: bool
    size: int | None = None  # of an allocation


Node = KernelLaunch | Transfer | Child | Other


@record("identity.launch-set")
class LaunchSet:
    """A graph's nodes, in the order of capture. The same code gives the same digest anywhere."""

    nodes: tuple[Node, ...]

    @property
    def digest(self) -> str:
        return digest(self)

    def __len__(self) -> int:
        return len(self.nodes)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def walk(self) -> Iterator[Node]:
        """Every node, those of child graphs too."""
        for node in self.nodes:
            yield node
            if isinstance(node, Child):
                yield from LaunchSet(node.nodes).walk()

    @property
    def kernels(self) -> tuple[KernelLaunch, ...]:
        return tuple(node for node in self.walk() if isinstance(node, KernelLaunch))

    def diff(self, other: "LaunchSet") -> tuple[Difference, ...]:
        """The differences that enter the digest. Code that is unknown on both sides is not one."""
        found = diff(self.comparable_with(other), other.comparable_with(self))
        return tuple(d for d in found if d.matters and (not d.unknown or d.before != d.after))

    def comparable_with(self, other: "LaunchSet") -> "LaunchSet":
        """This set, in which a cubin has its former digest if `other` was saved with that one.

        A launch has its own block and cluster size, so the former digest is enough to compare two.
        """
        theirs = {k.code.digest for k in other.kernels if isinstance(k.code, ArtifactIdentity)}

        def migrated(node: Node) -> Node:
            match node:
                case Child():
                    return replace(node, nodes=tuple(map(migrated, node.nodes)))
                case KernelLaunch(code=ArtifactIdentity(former_digest=str(old))) if old in theirs:
                    return replace(node, code=ArtifactIdentity(None, Kind.CUBIN, old))
            return node

        return LaunchSet(tuple(map(migrated, self.nodes)))

    def save(self, path: str | os.PathLike[str]) -> None:
        document = {"format": FORMAT, "version": VERSION, **to_json(self)}
        try:
            Path(path).write_text(json.dumps(document, indent=1) + "\n")
        except OSError as error:
            raise InputError(f"cannot write the launch set {path}: {error.strerror}") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "LaunchSet":
        """Raises InputError if the file is missing, damaged, foreign or of another version."""
        try:
            document = json.loads(Path(path).read_bytes())
            if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
                raise InputError("it is some other JSON file")
            if (version := document.pop("version", None)) != VERSION:
                raise InputError(f"it has version {version!r}, and this release reads {VERSION}")
            return from_json(cls, document)
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"cannot read the launch set {path}: {error}") from error

    def __str__(self) -> str:
        return "\n".join(f"{place:4} {_line(node)}" for place, node in enumerate(self.nodes))


def _line(node: Node) -> str:
    match node:
        case KernelLaunch():
            arguments = ", ".join(map(_argument, node.arguments))
            return f"{brief(node.name)}<<<{node.grid}, {node.block}>>>({arguments})"
        case Transfer():
            source = _pointer(node.source) if node.source else f"0x{(node.pattern or b'').hex()}"
            return f"{node.name} {node.extent}: {source} -> {_pointer(node.target)}"
        case Child():
            return f"{node.name} of {len(node.nodes)} nodes"
        case Other():
            return f"{node.name} (cannot be seen into)" if node.opaque else node.name


def _argument(argument: Argument) -> str:
    if not argument.compared:
        return f"<{argument.size} bytes, not compared>"
    return " ".join(map(_pointer, argument.pointers)) or str(argument.value)


def _pointer(pointer: Pointer) -> str:
    base = pointer.name or pointer.allocation
    return f"{base}+{pointer.offset}" if pointer.offset else base


def brief(name: str, width: int = 100) -> str:
    """A kernel's name for a message. With its template arguments, one can fill a screen."""
    return name if len(name) <= width else name[: width - 3] + "..."
