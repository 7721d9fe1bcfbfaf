"""The store, for a framework that has a compiler of its own."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from identity.artifacts import Kind, Origin
from identity.cache import outcomes, pipeline
from identity.cache.artifact import Artifact, content
from identity.cache.envelope import outputs_of
from identity.cache.local import lookup
from identity.cache.local import store as stores
from identity.cache.local.entries import Files
from identity.errors import InputError
from identity.findings import Finding
from identity.records import diff, digest, record


@record("identity.external-key")
class _Key:
    inputs: Any
    kind: Kind


def get_or_build(
    record: object,
    build: Callable[[], bytes | Mapping[str, bytes]],
    *,
    kind: str = "opaque",
    name: str | None = None,
) -> Artifact:
    """The artifact stored for `record`; else what `build()` returns, built once among processes.

    `record` is a record or a dict, and must hold everything that the bytes depend on: nothing else
    is checked. If one of its `or_unknown` fields is None, the result is not cached. `build` returns
    bytes, or several outputs as {name: bytes}, which are stored and served together.
    """
    if kind not in tuple(Kind):
        raise InputError(f"there is no kind {kind!r}; choose from {', '.join(Kind)}")
    store, key = stores.for_compiling(), digest(_Key(record, Kind(kind)))
    title = name or type(record).__name__

    def hold(artifact: Artifact) -> Files:
        files = lookup.files_of(artifact)
        store.memory.put(key, attrs.evolve(artifact, origin=Origin.MEMORY), None, files)
        return files

    def serve(artifact: Artifact) -> Artifact:
        artifact = attrs.evolve(artifact, builder=rebuild)
        return outcomes.hit(store, artifact, hold(artifact))

    def find() -> Artifact | None:
        return (artifact := lookup.stored(store, key)) and serve(artifact)

    def adopt(entry: Artifact) -> Artifact:
        lookup.save(store, entry)
        return serve(entry)

    def why() -> str:
        return "nothing is stored for its record"

    def fresh() -> Artifact:
        outcomes.miss(store, title, why)
        payload = _checked(build())
        findings = tuple(
            Finding("unknown-input", f"{'.'.join(change.path)} is unknown", title)
            for change in diff(record, record)
            if change.matters
        )
        artifact = Artifact(
            name=title,
            kind=Kind(kind),
            key=None if findings else key,
            origin=Origin.COMPILED,
            **content(payload),
            findings=findings,
            builder=rebuild,
        )
        if artifact.key:
            lookup.save(store, artifact)
            hold(artifact)
        outcomes.count_findings(store, artifact)
        return artifact

    def rebuild(_: Artifact) -> Artifact:
        store.evict(key)
        return fresh()

    if held := store.memory.get(key):
        return outcomes.hit(store, held.artifact, held.files)
    artifact = pipeline.obtain(
        store,
        title,
        lock_key=key,
        subject=lambda: key,
        find=find,
        adopt=adopt,
        build=lambda _: fresh(),
        why=why,
    )
    return outcomes.deliver(artifact, None)


def _checked(built: object) -> bytes | Mapping[str, bytes]:
    if isinstance(built, bytes | bytearray | memoryview):
        return bytes(built)
    wanted = "it must return bytes, or {name: bytes}"
    if not isinstance(built, Mapping):
        raise InputError(f"build() returned a {type(built).__name__}; {wanted}")
    try:
        return outputs_of(built)
    except ValueError as error:
        raise InputError(f"build() returned a mapping in which {error}; {wanted}") from None
