"""Compiling a project's kernels ahead of the jobs that need them."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from identity import settings
from identity.artifacts import Origin
from identity.cache.compiling.compilation import compile
from identity.cache.local import lookup
from identity.cache.local import store as stores
from identity.errors import IdentityError, StoreError
from identity.records import record, replace


@record("identity.warmed")
class Warmed:
    source: str
    arch: str | None
    options: tuple[str, ...]
    key: str | None = None
    origin: Origin | None = None
    shared: bool = False  # it is on the remote
    error: str | None = None  # why a job would still have to compile it


def warm(builds: Sequence[dict[str, Any]], jobs: int | None = None) -> Iterator[Warmed]:
    """The outcome of each build, given as keywords of `compile`, as soon as it is known.

    Unlike a compile, this insists: a kernel that cannot be stored, or pushed, is a failure.
    """
    store = stores.for_compiling()
    store.require()
    shared = None
    if settings.text("IDENTITY_REMOTE"):
        from identity.cache.shared import remote

        shared = remote.current()

    def one(build: dict[str, Any]) -> Warmed:
        outcome = Warmed(str(build["source"]), build["arch"], build["options"])
        try:
            artifact = compile(**build, strict=True)
            outcome = replace(outcome, arch=artifact.arch, key=artifact.key, origin=artifact.origin)
            if not lookup.stored(store, str(artifact.key)):
                raise StoreError(f"it could not be kept in {store.path}")
            if shared and shared.pushes:
                shared.require(artifact)
                outcome = replace(outcome, shared=True)
        except IdentityError as error:
            return replace(outcome, error=str(error))
        return outcome

    # Threads are enough: the compilers run without the GIL.
    pool = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)))
    try:
        for done in as_completed([pool.submit(one, build) for build in builds]):
            yield done.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a compile.
