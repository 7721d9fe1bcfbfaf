"""Running from imported bundles, on a machine with no compiler (IDENTITY_NO_COMPILER).

The compiler is taken on the signer's word, and so are those of its own headers that this machine
lacks. Everything else is checked as for any hit: source, options, target and every other header.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn

import attrs

from identity import settings, toolchain
from identity.artifacts import Kind, Origin
from identity.cache import outcomes
from identity.cache.artifact import Artifact
from identity.cache.compiling.explain import Miss, differences
from identity.cache.compiling.logs import moved
from identity.cache.keys import CompileKey, Request, any_release
from identity.cache.local import counters, lookup
from identity.cache.local.entries import EntryType, slot
from identity.cache.local.store import Store
from identity.cache.local.witness import witness
from identity.cache.shared.imported import portable_request
from identity.errors import CacheMissError, InputError, ToolchainError
from identity.headers.manifest import Manifest, Reader, locate
from identity.records import digest
from identity.toolchain.job import Compiler, Job

# nvcc's host compiler brings headers too.
_HOST_HEADERS = re.compile(r"\d+:/usr/(include|lib/gcc)/")
_ANY_TARGET = tuple(range(50, 200))


class NoCompiler:
    """Stands in for a toolchain, so that arguments are checked as they are with one."""

    kinds = (Kind.CUBIN, Kind.PTX, Kind.LTOIR, Kind.FATBIN, Kind.OBJECT)
    include_dirs = ()
    has_other_paths = False

    def __init__(self, name: str, *targets: str) -> None:
        if name not in toolchain.NAMES:
            choices = ", ".join(toolchain.NAMES)
            raise InputError(f"there is no compiler {name!r}; choose from {choices}")
        for arch in targets:
            if not re.fullmatch(r"(sm|compute)_([5-9]|1\d)\d[af]?", arch):
                raise InputError(f"there is no target {arch!r}; name one such as sm_90")
        self.name, self.compiler = name, any_release(name)

    def architectures(self) -> tuple[int, ...]:
        return _ANY_TARGET

    def analyse(self, job: Job, reader: Reader) -> NoReturn:
        _cannot_compile(job)

    def compile(self, job: Job) -> NoReturn:
        _cannot_compile(job)


def serve(store: Store, job: Job, compiler: Compiler, revisions: Mapping[str, str]) -> Artifact:
    """The artifact imported last that fits. Raises CacheMissError, which says what differs."""
    request = Request.of(job, compiler, revisions)
    call = (digest(request), job.roots, job.place)
    held = store.memory.get(call)
    if held and held.witness and held.witness.holds() and _inputs(held.artifact).is_in_place(job):
        return outcomes.hit(store, held.artifact, held.files)
    store.reopen()
    try:
        if found := find(store, request, job):
            artifact, reader = found
            files = [*lookup.files_of(artifact), (EntryType.INDEX, slot(EntryType.INDEX, request))]
            in_memory = attrs.evolve(artifact, origin=Origin.MEMORY)
            store.memory.put(call, in_memory, witness(reader), files)
            return outcomes.deliver(outcomes.hit(store, artifact, files), None)
        store.counts["misses"] += 1
    finally:
        counters.flush(store)
    reason = "; ".join(why(store, request, job).reasons)
    raise CacheMissError(f"{job.name} is not cached, and IDENTITY_NO_COMPILER is set: {reason}")


def find(store: Store, request: Request, job: Job) -> tuple[Artifact, Reader] | None:
    """The artifact imported last that fits, and what was read to prove that."""
    wanted = digest(request)
    for artifact in _placed(lookup.indexed(store, request), job):
        reader = Reader(artifact.roots)
        if (
            digest(portable_request(artifact)) == wanted
            and _inputs(artifact).is_in_place(job)
            and reader.confirms(_expected(artifact))
        ):
            return artifact, reader
    return None


def why(store: Store, request: Request, job: Job) -> Miss:
    miss = _from_nearest(store, request, job)
    reasons = [store.problem] if store.problem else [*miss.reasons]
    if store.path is None:
        reasons = ["the cache is turned off, by IDENTITY_NO_CACHE or cache=False"]
    elif settings.text("IDENTITY_REMOTE"):
        reasons.append("the remote is not asked without a compiler")
    return Miss(miss.nearest, reasons)


def _inputs(artifact: Artifact) -> CompileKey:
    assert artifact.inputs is not None
    return artifact.inputs


def _placed(artifacts: Iterable[Artifact], job: Job) -> Iterator[Artifact]:
    """The artifacts, with the caller's folders and then the signer's toolkit as their roots."""
    for artifact in artifacts:
        if artifact.inputs:
            roots = (*job.roots, *artifact.roots[portable_request(artifact).folders :])
            yield attrs.evolve(moved(artifact, roots), builder=_cannot_compile)


def _expected(artifact: Artifact) -> Manifest:
    """The artifact's manifest, with the compiler's own headers marked absent where they are."""
    manifest, users = _inputs(artifact).manifest, portable_request(artifact).folders
    has_host = _inputs(artifact).request.compiler.name == "nvcc"
    gone = {
        name
        for name in manifest.files
        if (int(name.partition(":")[0]) >= users or (has_host and _HOST_HEADERS.match(name)))
        and not os.path.exists(locate(name, artifact.roots))
    }
    return Manifest(
        files={name: sha256 for name, sha256 in manifest.files.items() if name not in gone},
        absent=tuple(sorted({*manifest.absent, *gone})),
        aliases={name: first for name, first in manifest.aliases.items() if name not in gone},
    )


def _from_nearest(store: Store, request: Request, job: Job) -> Miss:
    def reasons(artifact: Artifact) -> list[str]:
        portable = portable_request(artifact)
        fits = portable.folders == request.folders
        manifest = _expected(artifact) if fits else _inputs(artifact).manifest
        earlier = CompileKey(portable, manifest, _inputs(artifact).location)
        return list(differences(earlier, request, job, Reader(artifact.roots)))

    earlier = [*lookup.indexed(store, request), *lookup.indexed(store, request.name)]
    compared = [Miss(artifact.key, reasons(artifact)) for artifact in _placed(earlier, job)]
    if not compared:
        return Miss(None, [f"no bundle with {job.name} has been imported"])
    nearest = min(compared, key=lambda miss: len(miss.reasons))
    return Miss(nearest.nearest, nearest.reasons or ["it was not imported from a bundle"])


def _cannot_compile(what: Job | Artifact) -> NoReturn:
    raise ToolchainError(f"{what.name} must be compiled, but IDENTITY_NO_COMPILER is set")
