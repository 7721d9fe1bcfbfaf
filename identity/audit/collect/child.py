"""Calling a function in a fresh Python process.

multiprocessing would import the user's main script again, and cannot set the environment.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from identity.errors import IdentityError
from identity.search_path import without_project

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
    script = getattr(sys.modules["__main__"], "__file__", "")

    def searched(folders: list[str]) -> list[str]:
        return [os.path.abspath(folder) for folder in without_project(folders, script)]

    if given := variables.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(searched(given.split(os.pathsep)))
    path = searched(sys.path)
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
