"""What an object needs beyond other outputs: to link beside an equal one, and no unseen input.

nvcc names a file's device code, and its anonymous namespace, after its path and its first external
definition. Where it finds none, it takes the number of its process, or else the seed. We give equal
sources one path and one seed, so their objects would define the same symbols.
"""

import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

from identity.artifacts import Kind
from identity.findings import Finding
from identity.toolchain.job import Job, Output
from identity.toolchain.nvcc.arguments import flags_in
from identity.toolchain.nvcc.symbols import localised

_LINKS_ON_DEVICE = re.compile(
    r"(?<!\S)--?(dc|device-c|(rdc|relocatable-device-code)[= ]true|d?lto|dlink-time-opt"
    r"|ewp|extensible-whole-program)(?!\S)"
)
# This is a directive and the name of its file, as they stand inside the string of an `asm`.
_ASSEMBLER_INPUT = re.compile(rb'\.inc(?:bin|lude)(?:\s|\\t|")+(?:\\"|[\w./])')


def naming_options(job: Job, environment: Mapping[str, str]) -> list[str]:
    if job.kind is not Kind.OBJECT:
        return []
    # Only the front ends get this seed, so an object that has a name of its own does not show it.
    return [f"-X{tool}=--frandom-seed={_seed(job, environment)}" for tool in ("cudafe", "cicc")]


def finish(job: Job, environment: Mapping[str, str], folder: Path, output: Output) -> Output:
    """`folder` has the files that nvcc kept."""
    if any(_ASSEMBLER_INPUT.search(path.read_bytes()) for path in folder.glob("*.cpp4.ii")):
        message = "inline assembly reads a file with .incbin or .include, which is not tracked"
        output = output._replace(findings=(Finding("unbounded-source", message, job.name),))
    name = b"".join(path.read_bytes() for path in folder.glob("*.module_id")).strip()
    # The device's linker needs the name, so it must be unique. The host's can do without it.
    if (seed := _seed(job, environment)) != job.seed or b"__fatbinwrap_" in output.data:
        return output._replace(names_place=name.endswith(b"_%08x" % seed))
    return output._replace(data=localised(output.data, name)) if name else output


def _seed(job: Job, environment: Mapping[str, str]) -> int:
    if not _LINKS_ON_DEVICE.search(" ".join([*job.options, *flags_in(environment)])):
        return job.seed
    return zlib.crc32(os.fsencode(job.place), job.seed) >> 1
