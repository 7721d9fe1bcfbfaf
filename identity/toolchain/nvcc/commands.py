"""nvcc's command line for a job, and the steps that nvcc would run for it."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from identity.artifacts import Kind
from identity.errors import InputError, ToolchainError
from identity.headers.manifest import Unreadable, read_file
from identity.toolchain import programs, scratch
from identity.toolchain.job import HIDDEN_PATH, HIDDEN_PATH_DECLARATION, Job
from identity.toolchain.nvcc.arguments import ShellSyntax
from identity.toolchain.options import PRE_INCLUDE, SYSTEM_INCLUDE, has, take

_PATH_MACROS = ("__FILE__", "__BASE_FILE__", "__builtin_FILE()", "__builtin_source_location()")

# nvcc pastes its arguments into shell commands, and quotes only paths and macros, and those badly.
_UNSAFE_IN_MACRO = re.compile(r'[$`\n]|\\(?:["\\]|$)')
_UNSAFE_IN_OPTION = re.compile(r"[$`\n;|&<>()]")


class Plan(NamedTuple):
    """What `nvcc -dryrun` says that it would do."""

    variables: dict[str, str]
    steps: list[str]
    preprocessing: list[list[str]]  # the host preprocessor's commands, one for each pass


def command_line(
    start: Sequence[str], job: Job, toolkit_roots: int, folder: Path, *, in_place: bool
) -> list[str]:
    """The command line. What it needs of the job's texts is written into `folder`."""
    source = source_path(job)
    users = job.roots[1 : len(job.roots) - toolkit_roots]
    _refuse_shell_syntax([source, str(folder), *users, *job.headers], job.options)
    options = [*job.options, *job.threads, *(f"-I{root}" for root in users)]
    if not has(job.options, "frandom-seed"):
        options.append(f"-frandom-seed={job.seed}")
    if job.hide_paths:
        (folder / "hidden.h").write_bytes(HIDDEN_PATH_DECLARATION)
        value = HIDDEN_PATH.replace('"', '\\"')
        options += ["-w", f'-Xcompiler=-include,"{folder}/hidden.h"']
        options += [f"-D{macro}={value}" for macro in _PATH_MACROS]
    if not in_place:
        texts = memory_folder(folder)
        for name, text in job.headers.items():
            _write(texts, name, name, text)
        # This is the name that appears in debug data.
        options.append(f'-Xcicc=--orig_src_file_name="{source}"')
        source = _write(texts, job.name, source, job.source)
        options = [f"-I{texts}", f'-Xcompiler=-iquote,"{job.roots[0] or "."}"', *options]
    if "-MD" in job.options:
        options += ["-MF", str(folder / "rules")]
    # The front end hashes the source's path into names.
    path = f"--orig_src_path_name=/{job.seed}"
    if job.kind is Kind.OBJECT:
        options += [f"-Xcudafe={path}", f'-Xcompiler=-ffile-prefix-map="{folder}"=.']
        options += [] if in_place else [f'-Xcudafe=--orig_src_file_name="{source_path(job)}"']
    phase = "-c" if job.kind is Kind.OBJECT else f"-{job.kind}"
    return [
        *(*start, phase, *([] if job.is_command else [f"-arch={job.arch}"]), "-x=cu", *options),
        # Objects and -G name the intermediate files, whose names are fixed only if they are kept.
        *(f"-Xcicc={path}", "-keep", f"-keep-dir={folder}"),
        *("-o", str(folder / "out"), f"./{source}" if source.startswith("-") else source),
    ]


def plan(command: list[str], environment: Mapping[str, str], directory: str = "") -> Plan:
    command = [*command, "-dryrun"]
    # Even a dry run writes temporary files.
    with scratch.folder() as folder:
        output = programs.output_of(command, {**environment, "TMPDIR": str(folder)}, directory)
    steps = re.findall(r"^#\$ (?!\w+=)(.*)", output, re.MULTILINE)
    try:
        preprocessing = [shlex.split(step) for step in steps if " -E -x c++ " in step]
    except ValueError as error:
        raise ToolchainError(f"nvcc would run a command that is not valid: {error}") from None
    if not preprocessing:
        raise programs.failure(command, "would not run a preprocessor", output)
    return Plan(dict(re.findall(r"^#\$ (\w+)=(.*)", output, re.MULTILINE)), steps, preprocessing)


def source_path(job: Job) -> str:
    """As the output is to name it, whether or not there is such a file."""
    return os.path.join(job.roots[0], job.name)


def is_in_place(job: Job) -> bool:
    """Whether the source is a file that nvcc can be given as it lies, as a user would give it."""
    try:
        seen = None if job.headers else read_file(os.path.join(job.directory, source_path(job)))
    except Unreadable:
        return False
    data = seen.data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n") if seen else None
    return data == job.source


def memory_folder(folder: Path) -> Path:
    return folder / "in" / "memory"


def _write(folder: Path, name: str, shown: str, text: bytes) -> str:
    if os.path.isabs(name) or ".." in name.split("/"):
        raise InputError(f"with nvcc, a header in memory cannot be named {name}; drop the / or ..")
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b'#line 1 "%s"\n%s' % (os.fsencode(shown), text))
    return str(path)


def _refuse_shell_syntax(paths: list[str], options: tuple[str, ...]) -> None:
    macros, options = take(options, "-D", "--define-macro")
    lists, options = take(options, *PRE_INCLUDE, *SYSTEM_INCLUDE)
    checks = (
        *product([*paths, *",".join(lists).split(",")], [scratch.UNSAFE_IN_PATH]),
        *product(macros, [_UNSAFE_IN_MACRO]),
        *product(options, [_UNSAFE_IN_OPTION]),
    )
    for text, unsafe in checks:
        if match := unsafe.search(text):
            raise ShellSyntax(
                f"nvcc would hand the {match[0]!r} in {text!r} to a shell; "
                "do without that character, or use NVRTC"
            )
