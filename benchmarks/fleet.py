"""What a job pays again and again: a result in the ledger, and a call of `agree`."""

import argparse
import importlib.util
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import identity
from benchmarks.running import REPO, table
from identity.policies.ledger import file as ledger_file
from identity.policies.ledger.entries import Ledger
from identity.records import replace

SAMPLE = ledger_file.read(REPO / "fixtures/ledger-v1.json").entries[0]
ONCE = """
import sys, timeit
from identity.policies.ledger import file
print(timeit.timeit(lambda: file.read(sys.argv[1]), number=1))
file.add(sys.argv[1], file.read(sys.argv[1]).entries[0])
print(timeit.timeit(file.sort_appended, number=1))
"""


def median(action, repeats=21):
    return statistics.median(timeit.repeat(action, number=1, repeat=repeats))


def ledger_of(size, path):
    entries = (replace(SAMPLE, key=replace(SAMPLE.key, name=f"k{n}")) for n in itertools.count())
    ledger_file.update(path, lambda _: Ledger(tuple(itertools.islice(entries, size))))
    first, sort = map(float, subprocess.check_output([sys.executable, "-c", ONCE, path]).split())
    add = median(lambda: ledger_file.add(path, next(entries)))
    both = median(lambda: (ledger_file.add(path, next(entries)), ledger_file.read(path)))
    return {
        "add a result": add,
        "add one and read the ledger again, as a check does": both,
        "a process's first read": first,
        "sorting at its exit": sort,
    }


def agreement():
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    values = {"flags": argparse.Namespace(lr=0.1, dtype=torch.bfloat16, data=Path("data"))}
    times = [median(lambda: identity.agree(values), repeats) for repeats in (1, 21)]
    table(["agree(), first call", "a later call"], [[f"{t * 1e3:.0f} ms" for t in times]])


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["IDENTITY_CACHE_DIR"] = f"{folder}/store"
        small, large = (ledger_of(size, Path(folder, f"{size}.json")) for size in (10, 10_000))
        rows = [[name, *(f"{t[name] * 1e3:.1f} ms" for t in (small, large))] for name in small]
        table(["ledger", "10 entries", "10,000 entries"], rows)
        if importlib.util.find_spec("torch"):
            agreement()


if __name__ == "__main__":
    main()
