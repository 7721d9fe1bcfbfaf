"""The state of the store."""

from identity.audit.model import StoreHealth
from identity.cache.local import counters, trial
from identity.cache.local.store import Store


def health(store: Store) -> StoreHealth:
    store.reopen()
    if (directory := store.directory) is None:
        return StoreHealth(store.path, store.problem)
    totals, write_problem = counters.current(store), trial.write_problem(directory)
    return StoreHealth(
        path=store.path,
        writable=write_problem is None,
        free_bytes=directory.free_bytes(),
        bytes=totals["bytes"],
        cap=counters.size_cap(),
        hits=sum(count for name, count in totals.items() if name.startswith("hits.")),
        misses=totals["misses"],
        damaged=totals["damaged"],
        io_errors=totals["io-errors"],
        write_problem=write_problem,
        lock_problem=None if write_problem else trial.lock_problem(directory),
    )
