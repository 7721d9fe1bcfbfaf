"""A machine is a folder with caches of its own, in which `identity` and programs are run."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from identity import audit
from tests.support import REPO

PTXAS = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"  # Releases differ in which an H100 has.
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


class Machine:
    def __init__(self, folder, **variables):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")])),
            "IDENTITY_CACHE_DIR": str(folder / "store"),
            "TRITON_CACHE_DIR": str(folder / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TRITON_DEFAULT_FP_FUSION": "1",
            **variables,
        }

    def start(self, *arguments, **variables):
        command = [sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.variables | variables, **pipes)

    def python(self, *arguments, **variables):
        return Ended(self.start(*arguments, **variables))

    def identity(self, *arguments, **variables):
        return self.python("-m", "identity", *arguments, **variables)

    def run(self, report, *arguments, **variables):
        return self.identity("run", "-o", report, *arguments, **variables)

    def choices(self, report):
        runtimes = audit.read(self.folder / report).runtimes
        return [choice for runtime in runtimes for choice in runtime.live.choices]

    def stats(self):
        return json.loads(self.identity("cache", "stats", "--json").output)


class Ended:
    def __init__(self, process):
        self.output, self.errors = process.communicate(timeout=900)
        self.status = process.returncode

    @property
    def printed(self):
        """The JSON that it printed. It must have succeeded."""
        assert self.status == 0, self.errors[-8000:]
        return json.loads(self.output)

    @property
    def result(self):
        assert "IdentityWarning" not in self.errors, self.errors[-8000:]
        return self.printed


def real_ptxas():
    from triton.backends.nvidia.compiler import get_ptxas

    return get_ptxas(90).path


def counting_ptxas(log):
    """The variables that select a ptxas which adds a line to `log` for each kernel."""
    script = log.with_name("ptxas")
    script.write_text(f'#!/bin/sh\n[ $# = 1 ] || echo >> {log}\nexec {real_ptxas()} "$@"\n')
    script.chmod(0o755)
    return dict.fromkeys(PTXAS, str(script))


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []
