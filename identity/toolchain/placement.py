"""Where a compiler runs, and how the paths that it is given are spelled.

The working directory is read once, so another thread's `chdir` cannot come between the analyser and
the compiler. Paths below IDENTITY_BASE_DIR become relative, which hides the checkout's name.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, takewhile

from identity import forks, settings
from identity.errors import InputError
from identity.toolchain.job import Job
from identity.toolchain.options import PRE_INCLUDE, SYSTEM_INCLUDE, replace_values, take

# Compilers make relative paths absolute with $PWD, if it leads to the working directory. This name
# does so everywhere.
NEUTRAL_NAME = "/proc/self/cwd"
_PATH_FLAGS = (*PRE_INCLUDE, *SYSTEM_INCLUDE)


def place(job: Job) -> Job:
    """The job as the compiler is to get it. Each root leads to the same folder as before."""
    cwd = job.directory or working_directory()
    if not os.access(cwd, os.X_OK):  # It was removed, or we may not enter it by its path.
        return job._replace(directory="", pwd=cwd)
    if not (base := base_folder()):
        # A command with relative paths is the same in every checkout, and so is its output.
        is_movable = job.is_command and not os.path.isabs(job.roots[0])
        return job._replace(directory=cwd, pwd=NEUTRAL_NAME if is_movable else _shell_name(cwd))
    roots, directory = job.roots, cwd
    if not below(base, cwd) and _can_move(job, base, cwd):
        roots, directory = tuple(os.path.join(cwd, root) for root in roots), base
    source, *others = (_relative(root, base, directory) for root in roots)
    return job._replace(
        roots=("" if source == "." else source, *others),
        directory=directory,
        pwd=NEUTRAL_NAME if below(base, directory) else _shell_name(cwd),
    )


def with_relative_options(job: Job) -> Job:
    """The job, with the paths that its options name below the base folder made relative.

    Options are text in the key, so this comes before any lookup. It settles the working directory.
    """
    if not (base := base_folder()) or not (cwd := working_directory()):
        return job

    def respell(path: str) -> str:
        return path if path in job.headers else _relative(path, base, cwd)

    options = with_paths(job.options, respell)
    return job if options == job.options else job._replace(options=options, directory=cwd)


def paths_in(options: Sequence[str]) -> list[str]:
    return take(options, *_PATH_FLAGS)[0]


def with_paths(options: Sequence[str], change: Callable[[str], str]) -> tuple[str, ...]:
    return replace_values(options, _PATH_FLAGS, change)


def base_to_enter(paths: Sequence[str]) -> str | None:
    """The base folder, if we are outside it, the first path is inside, and none is relative."""
    if not (base := base_folder()) or below(base, working_directory()):
        return None
    return base if all(map(os.path.isabs, paths)) and below(base, paths[0]) else None


def place_of(job: Job, output: str) -> str:
    """Where an object comes from and goes to, in words that are the same in another checkout."""
    cwd, base = working_directory(), base_folder()
    paths = [os.path.join(job.roots[0], job.name), output]
    paths = [_relative(path, base, base) for path in paths] if base else paths
    # A recursive make gives the same command in each of its folders, which must tell them apart.
    if top := base or _checkout_of(cwd):
        paths.append(_relative(cwd, top, top))
    elif not job.roots[0]:
        paths.append(cwd)
    return ", ".join(paths)


def _checkout_of(folder: str) -> str | None:
    if os.path.exists(f"{folder}/.git"):
        return folder
    return _checkout_of(parent) if (parent := os.path.dirname(folder)) != folder else None


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        # The folder was removed, which does no harm to a program that uses absolute paths.
        return ""


def _shell_name(cwd: str) -> str:
    """After `cd` through a link, $PWD is another name for the folder, and compilers prefer it."""
    name = settings.text("PWD") or cwd
    is_plain = os.path.isabs(name) and os.path.normpath(name) == name
    return name if is_plain and _is_same(name, cwd) else cwd


def base_folder(variables: Mapping[str, str] | None = None) -> str | None:
    """As this process has it, or one with these variables."""
    if not (path := (variables.get if variables else settings.text)("IDENTITY_BASE_DIR")):
        return None
    if not os.path.isabs(base := settings.expand_home(path)):
        raise InputError(f"IDENTITY_BASE_DIR is {path!r}; set it to an absolute path")
    return os.path.realpath(base)


def _can_move(job: Job, base: str, cwd: str) -> bool:
    """Whether the source is in the base folder, and only its roots can refer to the working one."""
    with forks.delayed():
        from identity.toolchain.tracked_options import NVCC, NVRTC, untracked
    options = paths_in(job.options) or untracked(job.options, NVCC | NVRTC, "")
    if job.headers or job.has_other_paths or options:
        return False
    return bool(below(base, os.path.join(cwd, job.roots[0])))


def below(base: str, path: str) -> str | None:
    """The path, spelled from `base` if it leads through that folder, by a link or not."""
    steps = accumulate(path.split("/"), lambda folder, name: f"{folder}/{name}")
    way_in = next((step for step in steps if _is_same(step or "/", base)), None)
    return None if way_in is None else base.rstrip("/") + path[len(way_in) :] or "/"


def _relative(path: str, base: str, start: str) -> str:
    """os.path.relpath would drop "link/..", and so lead to another folder."""
    if not os.path.isabs(path) or not (real := below(base, path)):
        return path
    down, up = ([name for name in text.split("/") if name] for text in (real, start))
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(down, up, strict=False))))
    return "/".join([".."] * (len(up) - shared) + down[shared:]) or "."


def _is_same(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False
