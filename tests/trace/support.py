"""Tracing a function in this process, which is quick, or scripts as their users would."""

import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import numpy as np
import torch

from identity.trace import folder, recording
from identity.trace.divergence import jobs

PLANTED = Path(__file__).with_name("planted.py")
ALL = [(0, 99)]
_numbers = count()


def trace(tmp_path, program, *arguments, operations=(), may_fail=False, **options):
    """The traces of a run of `program`, by process."""
    report = tmp_path / f"run{next(_numbers)}.json"
    plan = folder.begin(report, operations)._replace(**options)
    for seed in (
        torch.default_generator.seed,
        random.seed,
        np.random.seed,
    ):  # As a new process has them.
        seed()
    with ExitStack() as undo:
        writer = recording.start(plan, "test", undo)
        program(*arguments)
        assert writer.is_open or may_fail, "the tracer failed"
        writer.end(None, is_natural=True)
    return folder.traces(plan.link, report)


def steps_of(tmp_path, program, **options):
    (only,) = trace(tmp_path, program, **options).values()
    return list(only.steps())


def outcome_of(tmp_path, program, differences=(), **options):
    """Of `program(False)` against `program(True)`."""
    first, second = (trace(tmp_path, program, other, **options) for other in (False, True))
    return jobs.compare(first, second, ("a", "b"), differences)


def line_of(file, comment):
    lines = Path(file).read_text().splitlines()
    return next(n for n, line in enumerate(lines, 1) if f"  # {comment}" in line)


def python(*arguments, cwd, **variables):
    command = [sys.executable, *map(str, arguments)]
    root = str(Path(__file__).parents[2])
    path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, **variables}
    return subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=500
    )


def identity(*arguments, cwd, **variables):
    return python("-m", "identity", *arguments, cwd=cwd, **variables)


def run_all(cwd, runs, **variables):
    """Side by side. `runs` has the arguments of `identity run` for each report's name."""

    def run(name):
        done = identity("run", "-o", f"{name}.json", *runs[name], cwd=cwd, **variables)
        assert done.returncode == 0 and "identity:" not in done.stderr, (
            f"{name}: {done.stderr[-3000:]}"
        )
        return done.stdout

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(runs, pool.map(run, runs), strict=True))


def diff(cwd, first, second):
    done = identity("diff", "--json", f"{first}.json", f"{second}.json", cwd=cwd)
    assert done.returncode in (0, 1), done.stderr
    found = json.loads(done.stdout)
    assert found["same"] == (done.returncode == 0)
    return found
