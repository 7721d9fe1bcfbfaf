"""Starting peers, and printing tables."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from identity import toolchain
from identity.cuda import device
from identity.files import FileHashes

REPO = Path(__file__).parent.parent


class Refused(Exception):
    """The peer failed; the argument is the last line that it printed."""


def peers():
    """Those that can run here."""
    usable = {
        "identity": True,
        "cuda_core": True,
        "ccache": shutil.which("ccache") and shutil.which("nvcc"),
        "cupy": importlib.util.find_spec("cupy") and device.devices(),
    }
    return [peer for peer, present in usable.items() if present]


@cache
def nvrtc():
    return toolchain.select("nvrtc", FileHashes())


def call(peer, folder, source, repeats=0, includes=()):
    """One new process that asks `peer` for `source`, with its cache in `folder`."""
    environment = os.environ | {
        "BENCH_TOOLKIT": os.pathsep.join(nvrtc().include_dirs),
        "CUDA_CACHE_DISABLE": "1",  # NVRTC's own cache would turn a peer's miss into a hit
        "PYTHONPATH": os.pathsep.join([str(REPO), os.environ.get("PYTHONPATH", "")]),
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # imports are timed with warm bytecode
    arguments = [peer, str(folder), source.name, str(repeats), *includes]
    command = [sys.executable, "-m", "benchmarks.peers", *arguments]
    done = subprocess.run(
        command, cwd=source.parent, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise Refused(done.stderr.strip().rpartition("\n")[2])
    return json.loads(done.stdout)


def table(header, rows):
    """In Markdown, as docs/performance.md has them."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
