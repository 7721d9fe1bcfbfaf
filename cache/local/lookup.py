"""Finding the stored artifact for a request, and storing a new one.

Indexes and witnesses only say where to look. An artifact is served because its key is the digest of
this request with a manifest that holds here.
"""

import sys
from collections.abc import Iterator

from identity.artifacts import Origin
from identity.cache.artifact import Artifact, from_entry, to_entry
from identity.cache.envelope import Damaged
from identity.cache.keys import CompileKey, Request
from identity.cache.local.entries import EntryType, Files, slot
from identity.cache.local.store import Store
from identity.cache.local.witness import Witness, witness
from identity.headers.manifest import Reader
from identity.records import digest
from identity.toolchain.job import Job
from identity.toolchain.placement import working_directory

# This many builds of one request, or under one name, can be found again. They mostly come from
# different branches.
MAX_VARIANTS = 32


def find(store: Store, request: Request, job: Job) -> tuple[Artifact, Witness | None] | None:
    """The stored artifact that a compile would give now, with a witness to that if there is one."""
    if saved := store.get_value(EntryType.WITNESS, _witness_slot(request, job.roots)):
        key, proof = saved[0], Witness(*saved[1])
        artifact = stored(store, key) if proof.holds() else None
        if artifact and artifact.inputs and artifact.inputs.is_in_place(job):
            return artifact, proof
    for artifact in indexed(store, request):
        if reader := confirm(artifact, request, job):
            return artifact, save_witness(store, artifact, request, reader)
    return None


def confirm(artifact: Artifact, request: Request, job: Job) -> Reader | None:
    """What was read to prove that `artifact` answers `request` here; None if it does not."""
    if artifact.inputs is None:
        return None
    manifest, location = artifact.inputs.manifest, artifact.inputs.location
    if digest(CompileKey(request, manifest, location)) != artifact.key:
        return None
    reader = Reader(job.roots, job.directory)
    return reader if artifact.inputs.is_in_place(job) and reader.confirms(manifest) else None


def save_witness(
    store: Store, artifact: Artifact, request: Request, reader: Reader
) -> Witness | None:
    """Store a witness, so that the next process need not hash the headers."""
    if proof := witness(reader):
        key = _witness_slot(request, tuple(reader.roots))
        store.put_value(EntryType.WITNESS, key, (artifact.key, proof))
    return proof


def save(store: Store, artifact: Artifact) -> bool:
    """Store an artifact and index it. Returns whether that worked."""
    entry = to_entry(artifact)
    return store.put(EntryType.ARTIFACT, entry) and all(
        index(store, place, entry.key) for place in _index_slots(artifact)
    )


def index(store: Store, place: str, key: str) -> bool:
    with store.lock(place, timeout=1):
        keys = dict.fromkeys([key, *(store.get_value(EntryType.INDEX, place) or ())])
        return store.put_value(EntryType.INDEX, place, list(keys)[:MAX_VARIANTS])


def files_of(artifact: Artifact) -> Files:
    """What must stay in the store for this artifact to be found."""
    assert artifact.key is not None
    return [
        (EntryType.ARTIFACT, artifact.key),
        *((EntryType.INDEX, key) for key in _index_slots(artifact)),
    ]


def stored(store: Store, key: str) -> Artifact | None:
    try:
        entry = store.get(EntryType.ARTIFACT, key)
        return from_entry(entry, Origin.DISK) if entry else None
    except Damaged:
        store.counts["damaged"] += 1
        return None


def indexed(store: Store, subject: Request | str) -> Iterator[Artifact]:
    """The artifacts built for a request, or under a name, newest first."""
    for key in store.get_value(EntryType.INDEX, slot(EntryType.INDEX, subject)) or ():
        if artifact := stored(store, key):
            yield artifact


def has_name(store: Store, name: str) -> bool:
    """Whether anything was built under this name."""
    return store.get(EntryType.INDEX, slot(EntryType.INDEX, name)) is not None


def _index_slots(artifact: Artifact) -> list[str]:
    subjects: list[object] = [artifact.inputs.request] if artifact.inputs else []
    if artifact.inputs or artifact.described:
        subjects.append(artifact.name)
    return [slot(EntryType.INDEX, subject) for subject in subjects]


def _witness_slot(request: Request, roots: tuple[str, ...]) -> str:
    # A witness holds paths as text, which names other files in another encoding.
    encoding = sys.getfilesystemencoding()
    return slot(EntryType.WITNESS, request, roots, working_directory(), encoding)
