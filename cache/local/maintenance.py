"""Maintenance of a store: what is in it, whether it is whole, and making room."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from identity.artifacts import Kind, Origin
from identity.cache import envelope
from identity.cache.artifact import from_entry
from identity.cache.envelope import Damaged
from identity.cache.local import counters, entries, eviction, lookup
from identity.cache.local.store import Store
from identity.errors import StoreError
from identity.records import record
from identity.toolchain import scratch


@record("identity.cache-stats")
class Stats:
    path: str
    entries: int
    bytes: int
    cap: int
    hits: Mapping[str, int]  # by origin
    misses: int
    uncached: Mapping[str, int]  # by finding code
    io_errors: int
    remote_errors: int
    damaged: int
    evictions: int


@record("identity.cache-listing")
class Listing:
    key: str
    name: str
    kind: Kind
    arch: str | None
    bytes: int
    headers: int
    last_used: str


@record("identity.cache-verification")
class Integrity:
    checked: int
    damaged: Mapping[str, str]  # file -> what is wrong


def stats(store: Store) -> Stats:
    with _counted(store) as totals:
        files = entries.files(store.require())
    return Stats(
        path=store.require().path,
        entries=sum(file.is_artifact for file in files),
        bytes=sum(file.status.st_size for file in files),
        cap=counters.size_cap(),
        hits={o.value: totals[f"hits.{o}"] for o in Origin if o is not Origin.COMPILED},
        misses=totals["misses"],
        uncached={
            name.removeprefix("uncached."): count
            for name, count in sorted(totals.items())
            if name.startswith("uncached.")
        },
        io_errors=totals["io-errors"],
        remote_errors=totals["remote-errors"],
        damaged=totals["damaged"],
        evictions=totals["evictions"],
    )


def listing(store: Store) -> list[Listing]:
    """The whole artifacts, most recently used first."""
    with _counted(store):
        files = entries.files(store.require())
    return [
        Listing(
            key=file.key,
            name=artifact.name,
            kind=artifact.kind,
            arch=artifact.arch,
            bytes=artifact.size,
            headers=len(artifact.inputs.manifest.files) if artifact.inputs else 0,
            last_used=datetime.fromtimestamp(int(file.status.st_mtime), UTC).isoformat(),
        )
        for file in reversed(files)
        if file.is_artifact and (artifact := lookup.stored(store, file.key))
    ]


def check(store: Store, *, repair: bool = False) -> Integrity:
    """Read every entry in full; with `repair`, remove those that are damaged."""
    directory = store.require()
    with _counted(store):
        files = [file for file in entries.files(directory) if not file.temporary]
    damaged = {}
    for file in files:
        try:
            entry = envelope.unseal(directory.read(file.name), file.key)
            if file.is_artifact:
                from_entry(entry, Origin.DISK)
        except FileNotFoundError:  # The entry was evicted meanwhile.
            pass
        except (Damaged, OSError) as error:
            damaged[file.name] = str(error)
    if repair:
        with _counted(store):
            for name in damaged:
                directory.remove(name)
    return Integrity(len(files), damaged)


def prune(store: Store, size: int | None = None) -> eviction.Removal:
    """Evict down to `size` bytes, by default the cap, and remove abandoned temporary files."""
    limit = (counters.size_cap() or None) if size is None else size
    scratch.clear_abandoned()
    with _counted(store) as totals:
        return counters.sweep(store, totals, limit, limit or 0)


def clear(store: Store) -> eviction.Removal:
    """Remove every entry, and zero the counters."""
    store.memory.forget()
    with _counted(store) as totals:
        totals.clear()
        files = entries.files(store.require())
        return eviction.remove(store.require(), files, files)


@contextlib.contextmanager
def _counted(store: Store) -> Iterator[Counter[str]]:
    """The current totals. Unlike a compile, maintenance reports a fault, as StoreError."""
    directory = store.require()
    counters.flush(store)
    try:
        with counters.updating(store) as totals:
            yield totals
    except OSError as error:
        raise StoreError(f"{directory.path}: {error.strerror}") from error
