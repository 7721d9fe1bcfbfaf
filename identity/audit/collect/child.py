"""Calling a function in a fresh Python process.

multiprocessing would import the user's main script again, and cannot set the environment.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from identity.errors import IdentityError

_HOME = os.path.realpath(os.path.abspath(f"{__file__}/../../../.."))
_PROGRAM = """
import importlib, json, sys
sys.path[:], module, name, arguments = json.load(sys.stdin)
print("\\n" + json.dumps(getattr(importlib.import_module(module), name)(*arguments)))
"""


def call(
    function: Callable[..., object],
    *arguments: object,
    environment: Mapping[str, str],
    timeout: float,
    directory: str | None = None,
) -> Any:
    """The arguments and the result are JSON values. Raises IdentityError if it gives none."""
    import subprocess

    # A child of ours is no worker of a job under `identity run`.
    variables = {k: v for k, v in environment.items() if not k.startswith("_IDENTITY_RUN")}
    if given := variables.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(_outside_the_project(given.split(os.pathsep)))
    path = _outside_the_project(sys.path)
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _PROGRAM],
            input=json.dumps([path, function.__module__, function.__name__, arguments]).encode(),
            capture_output=True,
            env=variables,
            cwd=directory,
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = error.strerror if isinstance(error, OSError) else f"no answer in {timeout} s"
        raise IdentityError(f"a child process of the audit failed: {reason}") from error
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise IdentityError(f"a child process of the audit ended with {done.returncode}: {last}")
    return json.loads(done.stdout.splitlines()[-1])


def _outside_the_project(folders: list[str]) -> list[str]:
    """A project's own attrs.py or cuda.py must not be taken for the package that we need."""
    script = os.path.realpath(getattr(sys.modules["__main__"], "__file__", "."))
    project = {os.path.dirname(script), os.path.realpath(".")} - {_HOME}
    return [folder for folder in map(os.path.realpath, folders) if folder not in project]
