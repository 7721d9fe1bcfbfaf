"""The record of a build: a folder with a JSON file for each output, which `audit --build` reads.

Each launcher writes a file of its own, so none waits, and a later compile replaces its entry.
"""

import hashlib
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from identity.artifacts import Kind, Origin
from identity.cache import Artifact
from identity.cache.keys import CompileKey
from identity.errors import InputError
from identity.files import FileHashes
from identity.findings import Finding, Severity
from identity.launcher import outputs, process
from identity.launcher.command import Command, Declined, Reason
from identity.records import from_json, record, replace, to_json
from identity.toolchain import confinement, nvcc
from identity.toolchain.nvcc import arguments

VERSION = 1
# A rebuild needs these to be as the build had them.
VARIABLES = (*nvcc.VARIABLES, "IDENTITY_BASE_DIR", "PATH", "LD_LIBRARY_PATH")
# A step has these fields of its command. The dependency file does not shape the output.
COMMAND_FIELDS = tuple(name for name in Command._fields if name != "depfile")


@record("identity.build-step")
class Step:
    version: int
    directory: str
    variables: Mapping[str, str]
    nvcc: str
    source: str
    output: str
    kind: Kind
    arch: str
    include_dirs: tuple[str, ...]
    options: tuple[str, ...]
    sha256: str | None = None  # of the output; None if the compile failed
    size: int = 0
    findings: tuple[Finding, ...] = ()
    # The rest is known unless the command was left to nvcc.
    key: str | None = None
    origin: Origin | None = None
    inputs: CompileKey | None = None
    roots: tuple[str, ...] = ()


def add(folder: str, command: Command, artifact: Artifact) -> None:
    names = "size", "findings", "key", "origin", "inputs", "roots"
    known = {name: getattr(artifact, name) for name in names}
    _save(folder, replace(_step(command), sha256=artifact.digest, **known))


def run(folder: str, words: Sequence[str], command: Command, declined: Declined) -> int | None:
    """Have nvcc run a command that we declined, and record what it made. Returns its status."""
    if declined.reason is Reason.UNUSUAL_OUTPUT:
        return None
    try:
        child = subprocess.Popen(words, env=process.environment(), close_fds=False)
    except OSError:
        return None
    with child:
        status = child.wait()
    step, output = _step(command), Path(command.output)
    if status:
        message, remedy = f"nvcc ended with status {status}", "Mend the source."
        finding = Finding("compile-failed", message, step.source, None, Severity.ERROR, remedy)
    else:
        message = f"the command was left to nvcc, so its inputs are not known: {declined}"
        remedy = "Remove the cause to have it cached and reproducible."
        finding = Finding("left-to-nvcc", message, step.source, remedy=remedy)
        if output.is_file():
            step = replace(step, sha256=FileHashes().sha256(output), size=output.stat().st_size)
    _save(folder, replace(step, findings=(finding,)))
    return status


def read(folder: Path) -> list[Step]:
    """Raises InputError if there is no step, or one that cannot be read."""
    steps = []
    for path in sorted(folder.glob("*.step.json")):
        try:
            document = json.loads(path.read_bytes())
            if (version := document["version"]) != VERSION:
                raise InputError(f"it has format version {version}; upgrade kernel-identity")
            steps.append(from_json(Step, document))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is not a step of a build: {error}") from None
    if not steps:
        raise InputError(f"{folder} records no build; build with IDENTITY_BUILD_RECORD set to it")
    return steps


def _step(command: Command) -> Step:
    return Step(
        version=VERSION,
        directory=os.getcwd(),
        variables=confinement.variables(VARIABLES),
        arch=arguments.targets(command.options),
        **{name: getattr(command, name) for name in COMMAND_FIELDS},
    )


def _save(folder: str, step: Step) -> None:
    name = hashlib.sha256(os.fsencode(os.path.realpath(step.output))).hexdigest()[:32]
    try:
        os.makedirs(folder, exist_ok=True)
        outputs.write(f"{folder}/{name}.step.json", json.dumps(to_json(step)).encode())
    except OSError as error:
        process.say(f"{step.output} is not in the build record: {folder}: {error.strerror}")
