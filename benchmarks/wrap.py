"""The launcher beside ccache and sccache: what each serves after a change, and what each costs.

python -m benchmarks.wrap [stale] [speed] [crowd]
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.running import REPO, table
from identity.toolchain import nvcc

NVCC = nvcc.find().path
LAUNCHERS = {
    "identity": [sys.executable, "-m", "identity", "wrap"],
    **{name: [name] for name in ("ccache", "sccache") if shutil.which(name)},
}
TWO_TARGETS = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (80, 90)]
# Each pass leaves its text in the object, where it can be looked for.
MARKED = """#include <v.h>
#if __has_include(<probed.h>)
#undef V
#define V "after"
#endif
#ifndef FLAG
#define FLAG before
#endif
#define TEXT_(x) #x
#define TEXT(x) TEXT_(x)
#if !defined(__CUDA_ARCH__)
#include "host.h"
#elif __CUDA_ARCH__ == 900
#include "second_target.h"
#else
#include "first_target.h"
#endif
const char* host() { return "mark:" V "mark:" PASS "mark:" TEXT(FLAG); }
__global__ void k(const char** o) { *o = "mark:" PASS; }
"""
# One spends its time on code, and the other on reading headers, which is our worst case.
TIMED = {
    "48 kernels": """template <int N> __global__ void k(float* x) {
        float v = x[threadIdx.x];
        #pragma unroll
        for (int i = 0; i < 4; i++) v = sinf(v + N) * powf(v, i) + x[i];
        x[threadIdx.x] = v;
    }
    """
    + "".join(f"template __global__ void k<{number}>(float*);" for number in range(48)),
    "CUB": """#include <cub/block/block_reduce.cuh>
    __global__ void sum(int* x) { *x = cub::BlockReduce<int, 128>().Sum(x[threadIdx.x]); }
    """,
}


class Project:
    def __init__(self, folder, launcher):
        self.folder, self.launcher = Path(folder), launcher
        self.variables = os.environ | {
            **dict.fromkeys(("IDENTITY_CACHE_DIR", "CCACHE_DIR", "SCCACHE_DIR"), f"{folder}/cache"),
            "PYTHONPATH": os.pathsep.join([str(REPO), os.environ.get("PYTHONPATH", "")]),
            "SCCACHE_SERVER_PORT": str(20000 + os.getpid() % 10000),
        }
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)  # imports are timed with warm bytecode

    def write(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text)

    def start(self, *arguments):
        command = [*LAUNCHERS.get(self.launcher, []), NVCC, "-c", *arguments]
        return subprocess.Popen(command, cwd=self.folder, env=self.variables)

    def time(self, *commands):
        """Seconds on the clock and of CPU, for these at once. sccache's server is not counted."""
        began, cpu = time.perf_counter(), sum(os.times()[2:4])
        statuses = [process.wait() for process in [self.start(*words) for words in commands]]
        assert not any(statuses)
        return time.perf_counter() - began, sum(os.times()[2:4]) - cpu


@contextlib.contextmanager
def project(launcher):
    with tempfile.TemporaryDirectory() as folder:
        made = Project(folder, launcher)
        try:
            yield made
        finally:
            if launcher == "sccache":
                subprocess.run(
                    ["sccache", "--stop-server"], env=made.variables, capture_output=True
                )


def edit(name, macro="PASS"):
    return lambda project: project.write(name, f'#define {macro} "after"')


def edit_keeping_times(project):
    before = (project.folder / "second/v.h").stat()
    project.write("second/v.h", '#define V "after" ')
    os.utime(project.folder / "second/v.h", ns=(before.st_atime_ns, before.st_mtime_ns))


def variable(name):
    return lambda project: project.variables.update({name: "-DFLAG=after"})


def add_to_wrapper(project):
    project.write("flags", "-DFLAG=after")


def replace_assembler(project):
    project.write("bin/as", f'#!/bin/sh\nexec {shutil.which("as")} --defsym mark:after=1 "$@"')
    (project.folder / "bin/as").chmod(0o755)


SITUATIONS = {
    "header edited": edit("second/v.h", "V"),
    "header edited, size and mtime kept": edit_keeping_times,
    "edit that only the first target sees": edit("first_target.h"),
    "edit that only the second target sees": edit("second_target.h"),
    "edit that only the host pass sees": edit("host.h"),
    "new header shadows one": edit("first/v.h", "V"),
    "`__has_include` target appears": edit("first/probed.h"),
    "`NVCC_APPEND_FLAGS` set": variable("NVCC_APPEND_FLAGS"),
    "`NVCC_PREPEND_FLAGS` set": variable("NVCC_PREPEND_FLAGS"),
    "options file edited": lambda project: project.write("options", "-DFLAG=after"),
    "host compiler's wrapper adds a flag": add_to_wrapper,
    "another assembler on the `PATH`": replace_assembler,
}


def outcome(situation, launcher):
    change = SITUATIONS[situation]
    with project(launcher) as it:
        passes = "host.h", "first_target.h", "second_target.h"
        files = {
            "k.cu": MARKED,
            "second/v.h": '#define V "before"',
            **dict.fromkeys(passes, '#define PASS "before"'),
            **dict.fromkeys(("first/other.h", "options", "flags"), "\n"),
            "bin/host-g++": f'#!/bin/sh\nexec g++ $(cat {it.folder}/flags) "$@"',
        }
        for name, text in files.items():
            it.write(name, text)
        (it.folder / "bin/host-g++").chmod(0o755)
        it.variables["PATH"] = f"{it.folder}/bin:{it.variables['PATH']}"
        words = ["k.cu", "-o", "k.o", "-Ifirst", "-Isecond", *TWO_TARGETS]
        words += ["--options-file", "options"] if "options" in situation else []
        words += ["-ccbin", f"{it.folder}/bin/host-g++"] if "wrapper" in situation else []
        for step in lambda _: None, change:
            step(it)
            time.sleep(1.1)  # ccache does not trust a file that was written just now
            if it.start(*words).wait():
                return "fails"
        return "right" if b"mark:after" in (it.folder / "k.o").read_bytes() else "**stale**"


def stale():
    # Plain nvcc must show every change, or the table would mean nothing.
    assert all(outcome(situation, "nvcc") == "right" for situation in SITUATIONS)
    rows = [[name, *(outcome(name, launcher) for launcher in LAUNCHERS)] for name in SITUATIONS]
    table(["situation", *LAUNCHERS], rows)


def speed():
    for title, source in TIMED.items():
        time_source(title, source)


def time_source(title, source, rounds=5):
    """They take turns. Each miss has an empty cache, so it also probes and hashes the compiler."""
    misses, hits = ({name: [] for name in ("nvcc", *LAUNCHERS)} for _ in range(2))
    words = ["k.cu", "-o", "k.o", "-MD", "-MF", "k.d", "-O3", "-arch=sm_90"]
    for _ in range(rounds):
        for name in misses:
            with project(name) as it:
                it.write("k.cu", source)
                time.sleep(1.1)
                misses[name].append(it.time(words))
                hits[name] += [it.time(words) for _ in range(3) if name != "nvcc"]

    def median(times, column=0):
        return statistics.median(each[column] for each in times)

    bare, cpu = median(misses["nvcc"]), median(misses["nvcc"], 1)
    rows = [
        [
            "hit",
            *(f"{median(hits[n]) * 1e3:.0f} ms, {median(hits[n]) / bare:.1%}" for n in LAUNCHERS),
        ],
        ["miss", *(f"{median(misses[n]) / bare:.2f} x" for n in LAUNCHERS)],
        ["miss, CPU time", *(f"{median(misses[n], 1) / cpu:.2f} x" for n in LAUNCHERS)],
    ]
    table([f"{title}, {bare:.1f} s with bare nvcc", *LAUNCHERS], rows)


def crowd(count=64):
    """Launchers that queued would leave cores idle, so the clock is set beside their CPU time."""
    cores, rows = min(len(os.sched_getaffinity(0)), count), []
    commands = [[f"k{number}.cu", "-o", f"k{number}.o"] for number in range(count)]
    for name in "nvcc", *LAUNCHERS:
        with project(name) as it:
            for number in range(count):
                it.write(f"k{number}.cu", f"__global__ void k{number}() {{}}")
            time.sleep(1.1)
            runs = [it.time(*commands) for _ in range(1 if name == "nvcc" else 2)]
            rows.append([name, *(f"{s:.2f} s, {cpu / s / cores:.0%} busy" for s, cpu in runs)])
    table([f"{count} at once on {cores} cores", "misses", "hits"], rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["stale", "speed", "crowd"]:
        {"stale": stale, "speed": speed, "crowd": crowd}[part]()
