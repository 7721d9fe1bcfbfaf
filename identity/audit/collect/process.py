"""A process as /proc shows it: this one, or another, which may be in a container."""

import os
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

from identity import libraries
from identity.errors import InputError

_SITE = re.compile(r".*/(?:site|dist)-packages(?=/)")
_PYTHON = re.compile(r"/(?:lib)?python(\d\.\d+)[^/]*$")


class Process(NamedTuple):
    pid: int
    mapped: list[libraries.Mapped]
    environment: dict[str, str]
    sites: list[str]  # where its Python packages are, as it spells them
    python: str | None
    started: float
    proc: str  # its folder in /proc
    root: str  # what leads from here to its "/"; empty if that is ours too


def this() -> Process:
    return Process(
        pid=os.getpid(),
        mapped=libraries.mapped(),
        environment=dict(os.environ),
        sites=[os.path.realpath(folder) for folder in sys.path if os.path.isabs(folder)],
        python="{}.{}".format(*sys.version_info),
        started=_started("/proc/self"),
        proc="/proc/self",
        root="",
    )


def other(pid: int) -> Process:
    """Another process. /proc shows only the environment that it started with."""
    proc = f"/proc/{pid}"
    try:
        mapped, started = libraries.mapped(pid), _started(proc)
        entries = os.fsdecode(Path(proc, "environ").read_bytes()).split("\0")
        program = os.fsdecode(Path(proc, "cmdline").read_bytes()).partition("\0")[0]
    except (FileNotFoundError, ProcessLookupError):
        raise InputError(f"there is no process {pid}") from None
    except PermissionError:
        raise InputError(f"process {pid} is not yours to read; run as its user") from None
    if not mapped:
        raise InputError(f"process {pid} has ended, or is a thread of the kernel")

    python = next((match[1] for file in mapped if (match := _PYTHON.search(file.path))), None)
    sites = [site for file in mapped if (site := site_of(file.path))]
    # Nothing from its virtual environment may be mapped yet, so we derive that from the program.
    if python and "/" in program:
        prefix = Path(os.readlink(f"{proc}/cwd"), program).parent.parent
        sites.insert(0, f"{prefix}/lib/python{python}/site-packages")
    return Process(
        pid=pid,
        mapped=mapped,
        environment=dict(entry.partition("=")[::2] for entry in entries),
        sites=list(dict.fromkeys(sites)),
        python=python,
        started=started,
        proc=proc,
        root=f"{proc}/root" if os.path.isdir(f"{proc}/root") else "",
    )


def site_of(path: str) -> str | None:
    """The folder of Python packages that holds a file, if one does."""
    match = _SITE.match(path)
    return match[0] if match else path.rpartition("/nvidia/")[0] or None


def _started(proc: str) -> float:
    ticks = int(Path(proc, "stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
