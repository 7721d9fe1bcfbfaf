"""Each scenario is a program in a process of its own: install() changes the whole process."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support import REPO

PROGRAMS = Path(__file__).with_name("programs")
THE_LINE = "import identity; identity.install()"


def start(folder, source, line=THE_LINE, **variables):
    """Run `line`, then `source`, with every framework's cache in `folder`."""
    folder.mkdir(exist_ok=True)
    text = source.read_text() if isinstance(source, Path) else textwrap.dedent(source)
    (folder / "program.py").write_text(f"{line}\n{text}")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")])),
        "CUPY_CACHE_DIR": str(folder / "cupy-cache"),
        "TRITON_CACHE_DIR": str(folder / "triton-cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor-cache"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Else a benchmark chooses a reduction's order, and two plain runs differ in the last bit.
        "TORCHINDUCTOR_FORCE_FILTER_REDUCTION_CONFIGS": "1",
        **variables,
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "program.py"], cwd=folder, env=environment, **pipes)


def finish(process):
    """The JSON values that it printed, one a line. It must succeed, with no warning of ours."""
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors[-6000:]
    assert "IdentityWarning" not in errors, errors[-6000:]
    return [json.loads(line) for line in output.splitlines()]


def run(folder, source, line=THE_LINE, **variables):
    return finish(start(folder, source, line, **variables))


# The one line, and what is needed to see from outside that it did something.
OBSERVED = f"""{THE_LINE}
import atexit, json, identity.graph.captured
_guards = []
identity.graph.captured.observers.append(_guards.append)
def _code(kernel):
    return kernel.code and getattr(kernel.code, "name", "cubin")
atexit.register(lambda: print(json.dumps([
    {{kernel.symbol: _code(kernel) for kernel in guard.launches.kernels}} for guard in _guards
])))
"""


def plain_and_installed(folder, source):
    """What a program prints alone and with the one line, and each guarded graph's kernels."""
    plain = start(folder / "plain", source, "")
    *installed, graphs = run(folder / "installed", source, OBSERVED)
    return finish(plain), installed, graphs
