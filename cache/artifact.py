"""Compiled code as users hold it, and as the store keeps it."""

import hashlib
from collections.abc import Callable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import attrs

from identity.artifacts import ArtifactIdentity, Kind, Origin
from identity.cache.envelope import Damaged, Entry
from identity.cache.keys import CompileKey
from identity.errors import InputError
from identity.findings import Finding
from identity.records import added, from_json, record, to_json
from identity.records.declaration import roles
from identity.records.framing import frame_value
from identity.toolchain.job import Compiler

if TYPE_CHECKING:
    from identity.runtime.modules import Module


def _read_only(mapping: Mapping[str, Any]) -> Mapping[str, Any]:
    """Every hit returns the same artifact, so no caller may change it."""
    return MappingProxyType(dict(mapping))


@attrs.frozen(kw_only=True, eq=False)
class Artifact:
    name: str
    kind: Kind
    key: str | None  # None if it may not be cached; `findings` then say why
    origin: Origin
    data: bytes = attrs.field(repr=lambda data: f"<{len(data)} bytes>")
    # Empty unless the build named its outputs. `data` is then the first of them.
    outputs: Mapping[str, bytes] = attrs.field(factory=dict, converter=_read_only, repr=False)
    findings: tuple[Finding, ...] = ()
    log: str = attrs.field(default="", repr=False)
    symbols: Mapping[str, str] = attrs.field(factory=dict, converter=_read_only, repr=False)
    # What the key is the digest of, and the folders that its manifest refers to.
    inputs: CompileKey | None = attrs.field(default=None, repr=False)
    roots: tuple[str, ...] = attrs.field(default=(), repr=False)
    toolkit_roots: int | None = attrs.field(default=None, repr=False)  # the last ones of `roots`
    # For a framework's kernel, in place of `inputs`: the text of each input, by its name.
    described: Mapping[str, str] | None = attrs.field(default=None, repr=False)
    # For nvcc's command line: the rooted names of the headers that a dependency file lists, and
    # whether each is a system header.
    included: Mapping[str, bool] | None = attrs.field(default=None, repr=False)
    _builder: "Callable[[Artifact], Artifact] | None" = attrs.field(default=None, repr=False)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `data`. For named outputs, it covers all their names and bytes."""
        framed = frame_value(list(self.outputs.items())) if self.outputs else self.data
        return hashlib.sha256(framed).hexdigest()

    @property
    def size(self) -> int:
        return sum(map(len, self.outputs.values())) if self.outputs else len(self.data)

    @property
    def identity(self) -> ArtifactIdentity:
        return ArtifactIdentity(self.key, self.kind, self.digest)

    @property
    def arch(self) -> str | None:
        return self.inputs.request.arch if self.inputs else (self.described or {}).get("arch")

    @property
    def options(self) -> tuple[str, ...] | None:
        return self.inputs.request.options if self.inputs else None

    @property
    def compiler(self) -> Compiler | None:
        return self.inputs.request.compiler if self.inputs else None

    def load(self) -> "Module":
        """Its kernels and globals, in the current context."""
        from identity.runtime.modules import load

        return load(self)

    def rebuild(self) -> "Artifact":
        """Evict this artifact and build it again, consulting no cache."""
        if self._builder is None:
            raise InputError(f"{self.name} did not come from a source, so it cannot be rebuilt")
        return self._builder(self)


@record("identity.stored-artifact")
class _Metadata:
    name: str
    log: str
    symbols: Mapping[str, str]
    inputs: CompileKey | None
    roots: tuple[str, ...]
    toolkit_roots: int | None = None
    described: Mapping[str, str] | None = added(default=None)
    included: Mapping[str, bool] | None = added(default=None)


def to_entry(artifact: Artifact) -> Entry:
    assert artifact.key is not None
    metadata = _Metadata(**{name: getattr(artifact, name) for name in roles(_Metadata)})
    return Entry(artifact.key, artifact.kind, to_json(metadata), artifact.outputs or artifact.data)


def from_entry(entry: Entry, origin: Origin) -> Artifact:
    """Raises Damaged if the entry does not hold an artifact."""
    try:
        metadata, kind = from_json(_Metadata, entry.metadata), Kind(entry.kind)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"it does not describe an artifact: {error}") from error
    fields = {name: getattr(metadata, name) for name in roles(_Metadata)}
    return Artifact(kind=kind, key=entry.key, origin=origin, **content(entry.payload), **fields)


def content(payload: bytes | Mapping[str, bytes]) -> dict[str, Any]:
    """The `data` and `outputs` of an artifact that holds one output, or several by name."""
    if isinstance(payload, bytes):
        return {"data": payload}
    return {"data": next(iter(payload.values())), "outputs": payload}
