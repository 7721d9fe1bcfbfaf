"""After a miss in memory, an artifact comes from the store, the remote or a build."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from identity import forks, settings
from identity.cache import outcomes
from identity.cache.artifact import Artifact
from identity.cache.local import counters
from identity.cache.local.store import Store
from identity.cache.shared import problems
from identity.cache.shared.search import Compare, Search
from identity.errors import InputError, warn
from identity.runtime import registry

if TYPE_CHECKING:
    from identity.cache.shared.remote import Remote


def obtain(
    store: Store,
    name: str,
    *,
    lock_key: str,
    subject: Callable[[], str],
    find: Callable[[], Artifact | None],
    adopt: Callable[[Artifact], Artifact | None],
    build: Callable[[Callable[[], None]], Artifact],
    why: Callable[[], str],
    compare: Compare | None = None,
) -> Artifact:
    """One process of a machine fetches or builds, and the others find what it stored.

    `subject` gives the digest of what is asked for. `adopt` checks and stores a signed entry.
    `build` is handed a way to let waiting processes go, should its result not be cacheable.
    `why` says why the store misses, and `compare` why an entry of the remote was not adopted.
    """
    store.reopen()
    try:
        if artifact := find():
            return artifact
        remote, search = open_remote(store)
        if search:
            registry.add_finding(problems.finding("remote-misconfigured", str(search.problem)))
            warn(str(search.problem), once=search.problem)
        with store.lock(lock_key) as lock:
            if artifact := find():
                return artifact
            if remote and (search := remote.fetch(store, subject(), adopt)).artifact:
                return search.artifact

            def of_remote() -> str:
                return "; ".join(search.reasons(compare)) if search else ""

            outcomes.allow_miss(store, name, why, of_remote)
            if search:
                outcomes.log("not fetching", name, of_remote)
            artifact = build(lock.release)
        if remote:
            remote.offer(store, artifact)
        return artifact
    finally:
        counters.flush(store)


def open_remote(store: Store) -> "tuple[Remote | None, Search | None]":
    """The remote that a compile would ask or, if its settings will not do, a search that failed."""
    if store.path is None or not settings.text("IDENTITY_REMOTE"):
        return None, None
    # These have fork hooks of their own, which go wrong if they appear while a fork waits. So they
    # are imported before the slow part.
    with forks.delayed():
        import concurrent.futures.thread  # noqa: F401
        import logging  # noqa: F401
    # This import is slow, as it brings in cryptography.
    with forks.delayed():
        from identity.cache.shared import remote

    try:
        with forks.delayed():  # This imports the storage client, and contacts nothing yet.
            return remote.current(), None
    except InputError as error:
        return None, Search(problem=str(error))
