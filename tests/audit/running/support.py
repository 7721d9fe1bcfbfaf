"""Real jobs under `identity run`."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from identity import audit
from tests.support import REPO

RUN = [sys.executable, "-m", "identity", "run"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def begin(script, *arguments, folder=".", options=(), prefix=(), **variables):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "job.py").write_text(textwrap.dedent(script))
    path = os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")]))
    # An edit within a second of the last one would not reach Python's own cache of bytecode.
    environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"} | variables
    command = [*prefix, *RUN, *options, "-o", "report.json", "job.py", *arguments]
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **PIPES)


def report_of(script, *arguments, folder=".", **keywords):
    with begin(script, *arguments, folder=folder, **keywords) as job:
        _, errors = job.communicate(timeout=400)
    assert (job.returncode, errors) == (0, ""), errors
    return audit.read(Path(folder, "report.json"))


@contextlib.contextmanager
def running(script, *arguments, **keywords):
    """The job, once it has printed a line."""
    with begin(script, *arguments, **keywords) as job:
        try:
            assert job.stdout.readline(), job.stderr.read()
            yield job
        finally:
            job.kill()


def eventually(holds):
    """The report, once the monitor has written one of which this holds."""
    deadline = time.monotonic() + 60
    while not (Path("report.json").exists() and holds(report := audit.read("report.json"))):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return report


def differences(before, after):
    return [f"{c.area} {c.subject}" for c in audit.compare(before, after) if c.matters]


def modules(runtime):
    return [module.name for module in runtime.live.modules]
