"""The store, for kernels that a framework compiles from inputs which we can name one by one.

Unlike the record of `get_or_build`, these inputs are kept with the entry, so a miss can be
explained. The framework has a cache in memory of its own, so nothing is held here.
"""

import hashlib
from collections.abc import Callable, Mapping
from functools import lru_cache

import attrs

from identity.artifacts import Kind, Origin
from identity.cache import outcomes, pipeline
from identity.cache.artifact import Artifact, content
from identity.cache.local import lookup
from identity.cache.local import store as stores
from identity.cache.local.store import Store
from identity.errors import CacheMissError
from identity.findings import Finding
from identity.records import digest, record
from identity.runtime import registry
from identity.text import abridged

Inputs = Mapping[str, str]
Outputs = Mapping[str, bytes]
_REASONS_SHOWN = 10
_VARIANT = ("arch ", "argument ", "attributes ", "option num_", "signature ")


@record("identity.described-key")
class _Key:
    name: str
    inputs: Inputs


def preimage(name: str, inputs: Inputs) -> str:
    """The key is the SHA-256 of this text, so a framework that hashes it gets the same key."""
    return _digest(name, tuple(inputs.items()))


@lru_cache(maxsize=16)  # One compile asks for its key several times.
def _digest(name: str, inputs: tuple[tuple[str, str], ...]) -> str:
    return digest(_Key(name, dict(inputs)))


def key_of(name: str, inputs: Inputs) -> str:
    return hashlib.sha256(preimage(name, inputs).encode()).hexdigest()


def get_or_build(
    name: str, inputs: Inputs, build: Callable[[], Outputs], is_current: Callable[[], bool]
) -> Outputs:
    """A build is stored only if `is_current` says afterwards that the inputs have not changed."""
    store, key = stores.for_compiling(), key_of(name, inputs)

    def why() -> str:
        return "; ".join(reasons(store, name, inputs, key))

    def fresh() -> Artifact:
        outcomes.miss(store, name, why)
        artifact = Artifact(
            name=name,
            kind=Kind.OPAQUE,
            key=key,
            origin=Origin.COMPILED,
            described=inputs,
            **content(build()),
        )
        if not is_current():
            return attrs.evolve(artifact, key=None)
        lookup.save(store, artifact)
        return artifact

    return _obtain(store, name, key, fresh, why).outputs


def get(name: str, key: str) -> Outputs | None:
    """What the store or the remote has under a key that an earlier process worked out."""

    def absent() -> Artifact:
        raise CacheMissError(name)

    try:
        return _obtain(stores.for_compiling(), name, key, absent, str).outputs
    except CacheMissError:
        return None


def refuse(name: str, finding: Finding) -> None:
    """Count and report a kernel that is about to be compiled without the cache."""
    store = stores.for_compiling()
    outcomes.allow_miss(store, name, lambda: finding.message)
    outcomes.miss(store, name, lambda: finding.message)
    store.counts[f"uncached.{finding.code}"] += 1
    registry.add_finding(finding)
    outcomes.report_findings(name, (finding,), None)


def _obtain(
    store: Store, name: str, key: str, build: Callable[[], Artifact], why: Callable[[], str]
) -> Artifact:
    def serve(artifact: Artifact) -> Artifact:
        return outcomes.hit(store, artifact, lookup.files_of(artifact))

    def adopt(artifact: Artifact) -> Artifact:
        lookup.save(store, artifact)
        return serve(artifact)

    return pipeline.obtain(
        store,
        name,
        lock_key=key,
        subject=lambda: key,
        find=lambda: (artifact := lookup.stored(store, key)) and serve(artifact),
        adopt=adopt,
        build=lambda _: build(),
        why=why,
    )


def latest(store: Store, name: str) -> Artifact | None:
    return next((each for each in lookup.indexed(store, name) if each.described), None)


def reasons(store: Store, name: str, inputs: Inputs, key: str) -> list[str]:
    """How these inputs differ from those of the nearest other build of this name."""
    others = (each for each in lookup.indexed(store, name) if each.key != key)
    found = [_differences(each.described, inputs) for each in others if each.described]
    if not found:
        return [f"no earlier build of {name} is in the cache"]
    # A build for other arguments is only one step away, but is a poor comparison.
    nearest = min(found, key=lambda why: (any(r.startswith(_VARIANT) for r in why), len(why)))
    return abridged(nearest, _REASONS_SHOWN)


def _differences(before: Inputs, after: Inputs) -> list[str]:
    """An input whose name is in brackets sums others up, so it is a reason only on its own."""
    changed = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    telling = [name for name in changed if not name.startswith("[")] or changed
    return [
        f"{name.strip('[]')} {before.get(name, 'unset'):.60} -> {after.get(name, 'unset'):.60}"
        for name in telling
    ]
