"""The launcher in a process of its own, as a build tool runs it."""

import os
import subprocess
import sys
from pathlib import Path

from identity.cache.local import maintenance, store
from tests.headers.support import tools
from tests.support import REPO

WRAP = [sys.executable, "-m", "identity", "wrap"]
TWO_TARGETS = ["-gencode", "arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=sm_90"]
# With these, nvcc skips the runtime's 180 headers, which are most of the time of a small compile.
LEAN = ["-D__CUDA_RUNTIME_H__", "-Xcompiler=-D__COMMON_FUNCTIONS_H__"]
LEAN += ["-include", str(Path(__file__).with_name("lean.h"))]


def nvcc():
    return tools("nvcc").compiler.parts[0].path


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path} | variables


def run(*words, cwd=None, status=0, **variables):
    done = subprocess.run(words, cwd=cwd, env=environment(**variables), capture_output=True)
    assert status in (None, done.returncode), done.stderr.decode()
    return done


def wrap(*arguments, **keywords):
    return run(*WRAP, nvcc(), *arguments, **keywords)


def made(*arguments, cwd=".", **variables):
    """The output of a lean compile, and whether it was a hit. It must be cached."""
    before = stats().misses
    done = wrap(*LEAN, *arguments, "-o", "out", cwd=cwd, **variables)
    assert (stats().uncached, done.stderr) == ({}, b"")
    return Path(cwd, "out").read_bytes(), stats().misses == before


def stats():
    return maintenance.stats(store.current())


def script(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(f"#!/bin/sh\n{text}\n")
    os.chmod(name, 0o755)
    return os.path.abspath(name)
