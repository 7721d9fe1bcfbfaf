"""Hits and misses beside the caches that check less, as medians."""

import os
import statistics
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import identity
from benchmarks.running import REPO, call, nvrtc, peers, table
from identity.headers.manifest import locate

KERNELS = {
    "no includes": 'extern "C" __global__ void k(float* x) { x[threadIdx.x] *= 2; }',
    "cuda_fp16": (REPO / "examples/half_axpy.cu").read_text(),
    "CUB": (REPO / "examples/block_sum.cu")
    .read_text()
    .replace('#include "include/tile.h"', "constexpr int TILE = 256;"),
}
PROCESSES = 7
MISSES = 15  # on a shared machine, one compile differs from the next by a fifth


def medians(runs):
    return {
        key: statistics.median(run[key] for run in runs) for key in ("first", "whole", "repeat")
    }


def hits(scratch, source):
    """The peers take turns, so that a slow moment of the machine falls on all of them."""
    for peer in peers():
        call(peer, scratch / peer, source)
    rounds = [
        {
            peer: call(peer, scratch / peer, source, 5 if peer == "ccache" else 200)
            for peer in peers()
        }
        for _ in range(PROCESSES)
    ]
    return {peer: medians([round_[peer] for round_ in rounds]) for peer in peers()}


def beside_the_floor(scratch, text):
    """The number of headers, a repeat hit, and one `os.stat` of each header, timed in turn."""
    os.environ["IDENTITY_CACHE_DIR"] = str(scratch / "identity")
    artifact = identity.compile(text, arch="sm_90")
    paths = [locate(name, artifact.roots) for name in artifact.inputs.manifest.files]
    actions = (lambda: identity.compile(text, arch="sm_90"), lambda: list(map(os.stat, paths)))
    rounds = [[timeit.timeit(action, number=1) for action in actions] for _ in range(1000)]
    return len(paths), *map(statistics.median, zip(*rounds, strict=True))


def misses(scratch, source):
    runs = {"bare": [], "empty": [], "known": []}
    for number in range(MISSES):
        edited = source.with_name(f"edited{number}.cu")
        edited.write_text(source.read_text() + "\n// edited")
        runs["bare"].append(call("nvrtc", scratch, source))
        runs["empty"].append(call("identity", scratch / f"empty{number}", source))
        runs["known"].append(call("identity", scratch / f"empty{number}", edited))
    return {name: medians(some)["first"] for name, some in runs.items()}


def compiles_among_eight(scratch, source, peer):
    """A process compiled if it says so, or else if it used half the CPU time of a lone miss."""
    alone = call(peer, scratch / f"alone-{peer}", source)["cpu"]
    with ThreadPoolExecutor(8) as pool:
        runs = pool.map(lambda _: call(peer, scratch / f"eight-{peer}", source), range(8))
        return sum(run.get("compiled", run["cpu"] > alone / 2) for run in runs)


def ms(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.2f} s"


def main():
    print(f"NVRTC {nvrtc().compiler.version}, {os.cpu_count()} cores\n")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        sources = {title: scratch / f"src/k{i}.cu" for i, title in enumerate(KERNELS)}
        (scratch / "src").mkdir()
        for title, source in sources.items():
            source.write_text(KERNELS[title])
        time.sleep(2)  # ccache does not trust a file that was written just now
        times = {title: hits(scratch, source) for title, source in sources.items()}
        measures = {"repeat": "repeat hit", "first": "first hit", "whole": "import and first hit"}
        table(
            ["measure", "kernel", *peers()],
            [
                [words, title, *(ms(times[title][peer][key]) for peer in peers())]
                for key, words in measures.items()
                for title in KERNELS
            ],
        )

        plain, cub, miss = times["no includes"], times["CUB"], misses(scratch, sources["CUB"])
        count, repeat, floor = beside_the_floor(scratch, KERNELS["CUB"])

        def versus(kernel, key, peer):
            return kernel["identity"][key], peer, kernel[peer][key] if peer in kernel else None

        ratios = [
            ("repeat hit, no includes", *versus(plain, "repeat", "cuda_core"), 0.25),
            ("repeat hit, CUB", repeat, f"{count} calls of os.stat", floor, 1.5),
            ("first hit, CUB", *versus(cub, "first", "ccache"), 1),
            ("import and first hit, CUB", *versus(cub, "whole", "cuda_core"), 0.4),
            ("miss, CUB, empty store", miss["empty"], "bare NVRTC", miss["bare"], 1.05),
            ("miss, CUB, headers known", miss["known"], "bare NVRTC", miss["bare"], 1.05),
        ]
        table(
            ["measure", "identity", "compared with", "ratio", "target"],
            [
                [measure, ms(ours), f"{peer} {ms(theirs)}", f"{ours / theirs:.2f}", target]
                for measure, ours, peer, theirs, target in ratios
                if theirs
            ],
        )
        counts = [compiles_among_eight(scratch, sources["CUB"], peer) for peer in peers()]
        table(["8 processes start cold", *peers()], [["compiles", *counts]])


if __name__ == "__main__":
    main()
