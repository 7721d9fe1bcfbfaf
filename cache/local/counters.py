"""The counters on disk. Their running total of bytes keeps the size cap without a scan."""

import atexit
import contextlib
import time
from collections import Counter
from collections.abc import Iterator

from identity import settings
from identity.cache.local import eviction
from identity.cache.local import store as stores
from identity.cache.local.entries import EntryType, slot
from identity.cache.local.store import Store
from identity.errors import InputError

_KEY = slot(EntryType.COUNTERS)
_SWEEP_EVERY = 24 * 3600
LOW_WATER = 0.9  # Evicting to just under the cap would mean a scan for every new entry.


def size_cap() -> int:
    """In bytes; 0 for none."""
    return settings.size("IDENTITY_CACHE_SIZE", 5 << 30)


def flush(store: Store, timeout: float = 0.05) -> None:
    """Save what this process has counted and used, and evict if the store is over its cap."""
    if store.directory is None:
        return
    while store.used:
        with contextlib.suppress(KeyError):  # Another thread may take the last one.
            store.directory.touch("{1}.{0}".format(*store.used.pop()))
    if not any(dict(store.counts).values()):
        return
    missed, cap = store.counts["misses"], size_cap()
    with contextlib.suppress(OSError), updating(store, timeout) as totals:
        over = 0 < cap < totals["bytes"]
        if over or (missed and time.time() - totals["swept-at"] > _SWEEP_EVERY):
            sweep(store, totals, cap or None, int(cap * LOW_WATER))


def sweep(store: Store, totals: Counter[str], above: int | None, down_to: int) -> eviction.Removal:
    removal = eviction.sweep(store.require(), above, down_to)
    totals["evictions"] += removal.entries
    totals["bytes"], totals["swept-at"] = removal.bytes_left, int(time.time())
    return removal


def current(store: Store) -> Counter[str]:
    """The totals, with this process's counts added. It takes no lock, and saves nothing."""
    totals = _saved(store)
    totals.update(dict(store.counts))
    return totals


def _saved(store: Store) -> Counter[str]:
    entry = store.get(EntryType.COUNTERS, _KEY)
    return Counter[str](entry.metadata if entry else {})


@contextlib.contextmanager
def updating(store: Store, timeout: float = 5) -> Iterator[Counter[str]]:
    """The totals, with this process's counts added; what the block leaves in them is saved."""
    with store.lock(_KEY, timeout) as lock:
        totals, mine = _saved(store), dict(store.counts)
        totals.update(mine)
        # The lock's holder is evicting already, so we skip that and save our counts later.
        if lock.timed_out:
            totals["bytes"], totals["swept-at"] = 0, int(time.time())
        yield totals
        if not lock.timed_out and store.put_value(EntryType.COUNTERS, _KEY, dict(totals)):
            store.counts.subtract(mine)


@atexit.register
def _flush_all() -> None:
    for store in stores.opened():
        with contextlib.suppress(InputError):  # A compile has reported the bad setting already.
            flush(store, timeout=1)
