"""Time and memory at ten times the headers, and with a thousand times the entries."""

import os
import statistics
import tempfile
import timeit
import tracemalloc
from pathlib import Path

import identity
from benchmarks.running import table
from identity.cache.envelope import Entry
from identity.cache.local import maintenance, store

KERNEL = '\nextern "C" __global__ void k(int* o) { *o = V0; }\n'


def cost(action, repeats):
    """Median seconds, and the peak of Python's memory."""
    seconds = statistics.median(timeit.repeat(action, number=1, repeat=repeats))
    tracemalloc.start()
    action()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak


def from_disk(get):
    store.current().memory.forget()
    assert get().origin == "disk"


def with_headers(folder, count):
    (folder / "inc").mkdir()
    for number in range(count):
        (folder / f"inc/{number}.h").write_text(f"#pragma once\n#define V{number} {number}\n")
    source = "".join(f"#include <{number}.h>\n" for number in range(count)) + KERNEL

    def get(**more):
        return identity.compile(source, arch="sm_90", include_dirs=[folder / "inc"], **more)

    miss = cost(lambda: get(cache=False), 5)
    get()
    return {"miss": miss, "disk hit": cost(lambda: from_disk(get), 21), "memory hit": cost(get, 21)}


def with_entries(folder, count):
    def get():
        return identity.compile("#define V0 1" + KERNEL, arch="sm_90")

    get()
    for number in range(count):
        store.current().put(store.EntryType.HASH, Entry(f"{number:064x}", "hash", None))
    return {
        "disk hit": cost(lambda: from_disk(get), 201),
        "prune": cost(lambda: maintenance.prune(store.current()), 3),
    }


def compare(what, measure, small, large):
    results = []
    for count in (small, large):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["IDENTITY_CACHE_DIR"] = f"{folder}/store"
            results.append(measure(Path(folder), count))
    for name, (seconds, peak) in results[0].items():
        later, higher = results[1][name]
        times = f"{seconds * 1e3:.3g} -> {later * 1e3:.3g} ms"
        ratios = f"{later / seconds:.1f}", f"{higher / peak:.1f}"
        yield [f"{small:,} -> {large:,} {what}", name, times, *ratios]


def main():
    rows = [
        *compare("headers", with_headers, 300, 3000),
        *compare("entries", with_entries, 100, 100_000),
    ]
    table(["growth", "measure", "time", "time ratio", "memory ratio"], rows)


if __name__ == "__main__":
    main()
