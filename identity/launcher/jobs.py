"""From a command to the toolchain and the job that `identity.compile` would have."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from identity import settings
from identity.artifacts import Kind
from identity.cache.compiling.arguments import choose, make_job
from identity.cache.local.store import Store
from identity.launcher.command import Command, Declined, Reason
from identity.toolchain import discovery, placement
from identity.toolchain.job import Job, Toolchain
from identity.toolchain.nvcc import Nvcc

# Distributions put such a script on the PATH. It can take nothing from elsewhere.
_FORWARDER = re.compile(rb'#! ?/\S+(?: \w+)?\n(?:#.*\n|\n)*(?:exec )?("?)(/[\w./+-]+)\1 "\$@"\s*')


class _Spelt(os.PathLike[str]):
    """A Path would drop a leading "./", which is part of __FILE__."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __fspath__(self) -> str:
        return self._path


class Prepared(NamedTuple):
    tools: Toolchain
    job: Job
    base: str  # the folder that was entered for the job, or ""


@contextlib.contextmanager
def prepared(command: Command, store: Store, variables: Mapping[str, str]) -> Iterator[Prepared]:
    """Enters the base folder, if the build is outside it and nothing refers to where the build is.

    Paths from there are the same in every checkout. The job holds only within the block.
    """
    tools = _toolchain(command, store, variables)
    folders, options = command.include_dirs, command.options
    base = placement.base_to_enter((command.source, *folders, *placement.paths_in(options)))
    if not base or (isinstance(tools, Nvcc) and not tools.runs_anywhere()):
        base = ""
    with contextlib.chdir(base) if base else contextlib.nullcontext():
        source, kind, output = _Spelt(command.source), command.kind, command.output
        job = make_job(tools, source, None, None, kind, folders, options, None, (), output=output)
        yield Prepared(tools, job, base)


def _toolchain(command: Command, store: Store, variables: Mapping[str, str]) -> Toolchain:
    if settings.flag("IDENTITY_NO_COMPILER"):
        return choose("nvcc", store.hashes, None, command.kind, ())[0]
    return Nvcc(
        discovery.Found(_locate(command.nvcc), "the command line"),
        store.hashes,
        command.options,
        objects=command.kind is Kind.OBJECT,
        for_wrappers=variables,
    )


def _locate(nvcc: str) -> str:
    """The program that a shell would run, or the one to which that only forwards."""
    folders = [""] if "/" in nvcc else os.get_exec_path()
    for path in (os.path.join(os.getcwd(), folder, nvcc) for folder in folders):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            with open(path, "rb") as file:
                match = _FORWARDER.fullmatch(file.read(1 << 12))
            return os.fsdecode(match[2]) if match else path
    raise Declined(Reason.UNSUPPORTED_COMPILER, f"{nvcc} is not found")
