"""Helpers that several test modules share."""

import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import identity
from identity.cache.local import store
from identity.files import SETTLING_NS

REPO = Path(__file__).parent.parent
KERNEL = '\nextern "C" __global__ void k(int* o) { *o = V; }\n'
PROJECT = """
[[tool.identity.kernels]]
source = "k.cu"
include_dirs = ["inc"]
defines = ["BK=32"]
architectures = ["sm_80", "sm_90"]
"""


def build(prelude="#define V 1", **keywords):
    """PTX for a kernel that stores the macro V."""
    return identity.compile(prelude + KERNEL, **{"arch": "sm_90", "kind": "ptx", **keywords})


def value(artifact):
    """The V that a kernel from `build` stores."""
    return int(
        re.search(rb"(?:mov\.\w32\s+%r\d+|st\.global\.\w32\s+\[\S+\]), (\d+);", artifact.data)[1]
    )


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def let_files_settle():
    time.sleep(1.5 * SETTLING_NS / 1e9)


def forget():
    """Leave the store on disk as the only cache."""
    store.current().memory.forget()


def start(code, *arguments):
    """A new Python process, in which `identity` and these helpers are imported."""
    prelude = f"import sys; sys.path.insert(0, {str(REPO)!r})\nfrom tests.support import *\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def finish(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output.strip()
