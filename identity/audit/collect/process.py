"""A process as /proc shows it: this one, or another, which may be in a container."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from identity import libraries
from identity.audit.collect import environment
from identity.cuda import device_code
from identity.errors import InputError
from identity.files import Stamp, stamp
from identity.libraries import Mapped

_SITE = re.compile(r".*/(?:site|dist)-packages(?=/)")
_PYTHON = re.compile(r"/(?:lib)?python(\d\.\d+)[^/]*$")


class Process(NamedTuple):
    pid: int
    mapped: list[Mapped]  # its program and libraries
    with_device_code: frozenset[str]  # the paths of those that hold some
    environment: dict[str, str]  # as a report has them
    patterns: tuple[str, ...]  # the site's own, by which variables were chosen
    sites: list[str]  # where its Python packages are, as it spells them
    python: str | None
    started: float
    proc: str  # its folder in /proc
    root: str  # what leads from here to its "/"; empty if that is ours too


def this(patterns: tuple[str, ...]) -> Process:
    mapped = [file for file in libraries.mapped() if file.is_code]
    return Process(
        pid=os.getpid(),
        mapped=mapped,
        with_device_code=_with_device_code(mapped, "/proc/self", ""),
        environment=_variables(dict(os.environ), patterns, ""),
        patterns=patterns,
        sites=[os.path.realpath(folder) for folder in map(str, sys.path) if os.path.isabs(folder)],
        python="{}.{}".format(*sys.version_info),
        started=_started("/proc/self"),
        proc="/proc/self",
        root="",
    )


def other(pid: int, patterns: tuple[str, ...] = ()) -> Process:
    """Another process. /proc shows only the environment that it started with."""
    proc = f"/proc/{pid}"
    try:
        mapped = [file for file in libraries.mapped(pid) if file.is_code]
        started = _started(proc)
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
    root, variables = root_of(pid), dict(entry.partition("=")[::2] for entry in entries)
    return Process(
        pid=pid,
        mapped=mapped,
        with_device_code=_with_device_code(mapped, proc, root),
        environment=_variables(variables, patterns, root),
        patterns=patterns,
        sites=list(dict.fromkeys(sites)),
        python=python,
        started=started,
        proc=proc,
        root=root,
    )


def root_of(pid: int) -> str:
    return root if os.path.isdir(root := f"/proc/{pid}/root") else ""


def path_of_mapping(proc: str, file: Mapped) -> str:
    """This path leads even to a deleted file, but it needs privileges."""
    return f"{proc}/map_files/{file.spans[0].start:x}-{file.spans[0].stop:x}"


def start_ticks(proc: str) -> int | None:
    """When a process started, which tells it from a later one of its number; None if it ended."""
    with contextlib.suppress(OSError):
        fields = _status(proc)
        return None if fields[0] == b"Z" else int(fields[19])
    return None


def parent_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return int(_status(f"/proc/{pid}")[1])
    return None


def _variables(variables: Mapping[str, str], patterns: Sequence[str], root: str) -> dict[str, str]:
    return environment.recorded(variables, patterns, root) | environment.placement(variables)


def _with_device_code(mapped: Iterable[Mapped], proc: str, root: str) -> frozenset[str]:
    def holds(file: Mapped) -> bool:
        paths = [root + file.path, path_of_mapping(proc, file)]
        for path in paths[file.deleted :]:
            with contextlib.suppress(OSError):
                return _is_in_file(path, stamp(os.stat(path)))
        return device_code.is_in_memory(file, proc)

    return frozenset(file.path for file in mapped if holds(file))


@cache
def _is_in_file(path: str, _: Stamp) -> bool:
    return device_code.is_in_file(path)


def site_of(path: str) -> str | None:
    """The folder of Python packages that holds a file, if one does."""
    match = _SITE.match(path)
    return match[0] if match else path.rpartition("/nvidia/")[0] or None


def _started(proc: str) -> float:
    ticks = int(_status(proc)[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _status(proc: str) -> list[bytes]:
    """The fields of `stat` that follow the program's name."""
    return Path(proc, "stat").read_bytes().rpartition(b")")[2].split()
