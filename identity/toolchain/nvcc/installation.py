"""What an nvcc is made of. It is asked once, and the store keeps the answer for later processes.

The answer holds while every path that it depends on has the same stamp, or is still absent.
"""

import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from identity import forks
from identity.files import FileHashes, Stamp, is_settled
from identity.toolchain import discovery, programs

WRAPPER = "nvcc's wrapper"
NVCC_FLAGS, HOST_FLAGS = "nvcc's flags", "host compiler's flags"
# The store's answers are filed under this. Raise it when `Installation` or its meaning changes.
_REVISION = 2


class Installation(NamedTuple):
    version: str
    architectures: tuple[int, ...]
    include_dirs: tuple[str, ...]
    search_path: str  # the PATH that nvcc gives the programs that it runs
    is_gcc: bool
    files: Mapping[str, str | None]
    assembler: Mapping[str, str | None]  # the files that only an object needs
    # What the host compiler runs, without and with objects, where its programs alone do not decide
    # that: it has a file of settings, or is Clang, which chooses among the installed GCCs.
    host_flags: tuple[str, str]
    wrappers: tuple[str, ...]  # the flags that a wrapper may change at any time, by name
    paths: tuple[str, ...]
    stamps: tuple[Stamp | None, ...]

    def holds(self) -> bool:
        return tuple(map(programs.stamp_of, self.paths)) == self.stamps


def find(
    start: Sequence[str],
    environment: Mapping[str, str],
    for_wrappers: Mapping[str, str],
    hashes: FileHashes,
) -> Installation:
    """`start` is nvcc and its -ccbin. Raises ToolchainError if it is too old, or does not work."""
    subject = _REVISION, tuple(start), environment
    if (saved := hashes.recall(subject)) and (known := Installation(*saved)).holds():
        return known
    with forks.delayed():
        from identity.toolchain import scratch
    began = time.time_ns()
    with scratch.folder() as folder:  # nvcc would use /tmp, which may be read-only.
        found = _probe(start, {**for_wrappers, **environment, "TMPDIR": str(folder)})
    statuses = [os.stat(path) for path in found.paths if os.path.exists(path)]
    if not found.wrappers and all(is_settled(status, began) for status in statuses):
        hashes.remember(subject, found)
    return found


def nvcc_steps(start: Sequence[str], environment: Mapping[str, str]) -> str:
    """What nvcc would run for a sample job, without the names of its temporary files."""
    with forks.delayed():
        from identity.toolchain.nvcc.commands import plan
    steps = plan([*start, "-fatbin", "/kernel.cu"], environment).steps
    return re.sub(r'[^"=]*/tmpxft_\w+|tmpxft_\w+', "", "\n".join(steps))


def host_steps(host: str, environment: Mapping[str, str], *, objects: bool) -> str:
    with forks.delayed():
        from identity.toolchain.nvcc.host import object_steps, preprocessor
    if objects:
        return "\n".join(map(shlex.join, object_steps(host, environment)))
    return shlex.join(preprocessor([host, "-E", "-x", "c++"], environment).command)


def _probe(start: Sequence[str], environment: Mapping[str, str]) -> Installation:
    # The imports are here, so that a hit does not pay for them.
    with forks.delayed():
        import shutil

        from identity.toolchain.nvcc import host as hosts
        from identity.toolchain.nvcc.commands import plan
    nvcc = start[0]
    version = programs.version_of(nvcc, oldest=discovery.REPRODUCIBLE, variables=environment)
    listed = programs.output_of([nvcc, "--list-gpu-code"], environment)
    variables, _, preprocessing = plan([*start, "-cubin", "kernel.cu"], environment)
    home, search_path = variables.get("_HERE_"), variables.get("PATH", "")
    inside, named = {**environment, "PATH": search_path}, preprocessing[0][0]
    host = shutil.which(named, path=search_path) or named
    front_end = hosts.preprocessor([host, "-E", "-x", "c++"], inside)
    files = {
        "nvcc": nvcc,
        "nvcc.profile": f"{home}/nvcc.profile",
        "cicc": f"{variables.get('CICC_PATH')}/cicc",
        "libdevice": f"{variables.get('NVVMIR_LIBRARY_DIR')}/libdevice.10.bc",
        "ptxas": shutil.which("ptxas", path=search_path),
        "fatbinary": shutil.which("fatbinary", path=search_path),
        "host compiler": host,
    }
    wrappers, paths = [], hosts.looks_at(host, inside)
    if os.path.isfile(launched := f"{home}/nvcc") and not os.path.samefile(launched, nvcc):
        files |= {"nvcc": launched, WRAPPER: nvcc}
        wrappers.append(NVCC_FLAGS)
    # GCC's driver leaves the work to cc1plus. Other compilers have no such program.
    files["host preprocessor"] = front_end.command[0] if front_end.command else host
    host_flags = "", ""
    if front_end.is_wrapped:
        wrappers.append(HOST_FLAGS)
    elif front_end.is_clang or front_end.settings:
        host_flags = shlex.join(front_end.command), host_steps(host, inside, objects=True)
        paths += front_end.settings
    if front_end.is_clang:
        files |= hosts.libraries(front_end.command[0], inside)
    assembler = hosts.assembler(host, inside)
    for_objects = {"cudafe++": shutil.which("cudafe++", path=search_path), "assembler": assembler}
    for_objects |= hosts.libraries(assembler, inside) if assembler else {}

    names = named, "as", "ptxas", "fatbinary", "cudafe++"
    paths += [os.path.join(folder, name) for folder in search_path.split(":") for name in names]
    paths = [*dict.fromkeys(filter(None, [*files.values(), *for_objects.values(), *paths]))]
    flags = shlex.split(" ".join(variables.get(n, "") for n in ("INCLUDES", "SYSTEM_INCLUDES")))
    return Installation(
        version=version,
        architectures=tuple(sorted(set(map(int, re.findall(r"sm_(\d+)", listed))))),
        include_dirs=tuple(flag.removeprefix("-I") for flag in flags if flag != "-isystem"),
        search_path=search_path,
        is_gcc=bool(front_end.command) and not front_end.is_clang,
        files=files,
        assembler=for_objects,
        host_flags=host_flags,
        wrappers=tuple(wrappers),
        paths=tuple(paths),
        stamps=tuple(map(programs.stamp_of, paths)),
    )
