"""What a compile would do now, and why. It compiles nothing, and changes no cache."""

import enum
from collections.abc import Sequence

from identity import settings
from identity.artifacts import Origin
from identity.cache import outcomes, pipeline
from identity.cache.artifact import Artifact
from identity.cache.compiling import building, explain, no_compiler
from identity.cache.compiling.compilation import Compilation
from identity.cache.compiling.explain import Miss
from identity.cache.envelope import Entry
from identity.cache.local import lookup
from identity.cache.local import store as stores
from identity.cache.local.entries import EntryType
from identity.cache.local.store import Store
from identity.cache.shared.search import Search
from identity.findings import Finding
from identity.records import digest, record
from identity.toolchain.job import Job, Toolchain


class Outcome(enum.StrEnum):
    HIT = "hit"
    COMPILE = "compile"
    ERROR = "error"


@record("identity.explanation")
class Explanation:
    hit: bool
    nearest: str | None  # the key of the hit, or of the store's build that it is compared with
    reasons: tuple[str, ...]
    findings: tuple[Finding, ...] = ()  # why it cannot be cached
    outcome: Outcome = Outcome.COMPILE
    origin: Origin | None = None  # where a hit would come from
    setting: str | None = None  # the one that would make it an error


class ReadOnlyStore(Store):
    """The store that a compile would use. Nothing saves its counters, or marks an entry as used."""

    def __init__(self) -> None:
        super().__init__(None)
        real = stores.for_compiling()
        real.reopen()
        self.path, self.directory, self.problem = real.path, real.directory, real.problem

    def put(self, entry_type: EntryType, entry: Entry) -> bool:
        return False


def explain_job(store: ReadOnlyStore, tools: Toolchain, job: Job) -> Explanation:
    """Looks with the compile's own functions and in its order, so that the two cannot disagree."""
    compilation = Compilation(store, tools, job, {})
    request = compilation.request
    if settings.flag("IDENTITY_NO_COMPILER"):
        if found := no_compiler.find(store, request, job):
            return _hit(found[0])
        return _miss(no_compiler.why(store, request, job), (), "IDENTITY_NO_COMPILER")
    if artifact := compilation.from_store():
        return _hit(artifact)
    remote, search = pipeline.open_remote(store)
    if remote:
        search = remote.search(
            digest(request), lambda entry: entry if lookup.confirm(entry, request, job) else None
        )
        if search.artifact:
            return _hit(search.artifact)

    if store.path is None:
        miss = Miss(None, ["IDENTITY_NO_CACHE is set, so no cache is asked"])
    elif store.problem:
        miss = Miss(None, [f"the store is refused: {store.problem}"])
    else:
        miss = explain.of_store(store, request, job)
    if search:
        miss = Miss(miss.nearest, [*miss.reasons, *_of_remote(search, compilation)])
    findings = building.foreseen(tools, job)
    setting = None
    if outcomes.fails_on_miss(store):
        setting = "IDENTITY_FAIL_ON_MISS"
    elif findings and settings.flag("IDENTITY_STRICT"):
        setting = "IDENTITY_STRICT"
    return _miss(miss, findings, setting)


def _of_remote(search: Search, compilation: Compilation) -> list[str]:
    """Another source, option or compiler puts a build in another folder, which no compile lists."""
    reasons, request = [*search.reasons(compilation.compare)], compilation.request
    if not any(search):
        from identity.cache.shared import inventory

        alike = (build for build in inventory.take().builds if build.request.name == request.name)
        if miss := explain.from_nearest(alike, request, compilation.job):
            changes = ", ".join(miss.reasons)
            reasons.append(f"the remote has another build of {request.name}: {changes}")
    return reasons


def _hit(artifact: Artifact) -> Explanation:
    return Explanation(True, artifact.key, (), (), Outcome.HIT, artifact.origin)


def _miss(miss: Miss, findings: Sequence[Finding], setting: str | None) -> Explanation:
    outcome = Outcome.ERROR if setting else Outcome.COMPILE
    return Explanation(False, miss.nearest, (*miss.reasons,), (*findings,), outcome, None, setting)
