"""What an nvcc command line asks for, and whether the cache can answer it."""

import enum
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from identity.artifacts import Kind
from identity.toolchain import tracked_options
from identity.toolchain.nvcc import UNTRACKED_VARIABLES
from identity.toolchain.nvcc.arguments import Option, flags_in, parse

# Where a command has -c and one of the first three, nvcc obeys the latter.
_KINDS = {"cubin": Kind.CUBIN, "ptx": Kind.PTX, "fatbin": Kind.FATBIN}
_OBJECTS = {"c", "dc", "dw"}
_OTHER_PHASES = {"E", "M", "MM", "cuda", "ltoir", "optix-ir", "dryrun"}
_FOR_MAKE = {"MD", "MMD", "MF", "MT", "MP"}
# The job has these in fields of its own, or they do not reach the compiler.
_TAKEN = {"", "c", "o", "x", "I", *_KINDS, *_FOR_MAKE}
# With -v, nvcc would print our commands in place of the user's.
_TRACKED = tracked_options.NVCC - {"v", "verbose"}


class Reason(enum.StrEnum):
    """Why a command is left to nvcc. docs/wrap.md explains each."""

    LINK = "link"
    NOT_A_COMPILE = "not-a-compile"
    NOT_CUDA = "not-cuda"
    SEVERAL_SOURCES = "several-sources"
    UNTRACKED_OPTION = "untracked-option"
    UNTRACKED_VARIABLE = "untracked-variable"
    UNUSUAL_OUTPUT = "unusual-output"
    SHELL_SYNTAX = "shell-syntax"
    UNSUPPORTED_COMPILER = "unsupported-compiler"
    COMPILE_FAILED = "compile-failed"
    LAUNCHER_FAULT = "launcher-fault"


class Declined(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(f"{detail} [{reason}]")
        self.reason = reason


class Depfile(NamedTuple):
    path: str
    target: str
    has_system_headers: bool
    has_phony_targets: bool


class Command(NamedTuple):
    """One source, compiled to one output."""

    nvcc: str
    source: str
    output: str
    kind: Kind
    include_dirs: tuple[str, ...]
    options: tuple[str, ...]
    depfile: Depfile | None = None


def read(words: Sequence[str]) -> tuple[Command, list[Option]]:
    """Raises Declined if the words do not compile one source. See `check` for the rest."""
    options = list(parse(words[1:]))
    names, inputs = {option.name for option in options}, _values(options, "")
    if names & _OTHER_PHASES or not inputs:
        raise Declined(Reason.NOT_A_COMPILE, "it makes no object, cubin, PTX or fatbin")
    if not (kinds := [_KINDS[name] for name in _KINDS if name in names]) and not names & _OBJECTS:
        raise Declined(Reason.LINK, "it links")
    # An option that we do not know may have a value, which would look like another source.
    sources = inputs if len(inputs) == 1 else [path for path in inputs if path.endswith(".cu")]
    if len(sources) != 1:
        _check_options(options)
        raise Declined(Reason.SEVERAL_SOURCES, "it has more than one input")
    kind, stem = kinds[0] if kinds else Kind.OBJECT, os.path.splitext(os.path.basename(*sources))[0]
    outputs = _values(options, "o")
    output = outputs[-1] if outputs else f"{stem}.{'o' if kind is Kind.OBJECT else kind}"
    kept, depfile = _passed_on(options), None
    if names & {"MD", "MMD"}:
        path = [f"{os.path.splitext(output)[0]}.d", *_values(options, "MF")][-1]
        target = [f"{stem}.o", *outputs, *_values(options, "MT")][-1]
        depfile = Depfile(path, target, "MMD" not in names, "MP" in names)
        # For a dependency file nvcc preprocesses the host's side too, as it always does for -c.
        kept += () if kind is Kind.OBJECT else ("-MD",)
    folders = [path for value in _values(options, "I") for path in value.split(",") if path]
    return Command(words[0], sources[0], output, kind, tuple(folders), kept, depfile), options


def check(command: Command, options: Sequence[Option], variables: Mapping[str, str]) -> None:
    """Raises Declined unless we can do all that nvcc would."""
    _check_options(options, flags_in(variables))
    if len(_values(options, "")) > 1:
        raise Declined(Reason.SEVERAL_SOURCES, "it has more than one input")
    languages = _values(options, "x") or [command.source.rpartition(".")[2]]
    if set(languages) != {"cu"}:
        raise Declined(Reason.NOT_CUDA, f"{command.source} is not compiled as CUDA")
    if name := next(filter(variables.get, UNTRACKED_VARIABLES), None):
        raise Declined(Reason.UNTRACKED_VARIABLE, f"{name} is set")
    if not os.path.isfile(command.source):
        raise Declined(Reason.COMPILE_FAILED, f"{command.source} is not a file")
    for path in command.output, *(command.depfile or ())[:1]:
        if not _is_ordinary(path, command.source):
            raise Declined(Reason.UNUSUAL_OUTPUT, f"{path} is no ordinary file that can be written")


def _check_options(options: Sequence[Option], more: Sequence[str] = ()) -> None:
    words = [*_passed_on(options), *_passed_on([o for o in parse(more) if o.name != "I"], set())]
    if findings := tracked_options.untracked(words, _TRACKED, ""):
        raise Declined(Reason.UNTRACKED_OPTION, findings[0].message)
    # nvcc has a warning or an error for each of these, and we leave it to say so.
    names = [option.name for option in options]
    is_repeated = any(names.count(name) > 1 for name in ("o", "MF", "MT"))
    is_stray = _FOR_MAKE & {*names} and not {"MD", "MMD"} & {*names}
    is_malformed = any(
        bool(option.value) != (option.name in ("o", "x", "I", "MF", "MT"))
        for option in options
        if option.name and option.name in _TAKEN
    )
    if is_repeated or is_stray or is_malformed or len(_KINDS.keys() & names) > 1:
        raise Declined(Reason.UNTRACKED_OPTION, "its options do not go together")


def _values(options: Sequence[Option], name: str) -> list[str]:
    return [option.value for option in options if option.name == name and option.value]


def _passed_on(options: Sequence[Option], taken: set[str] = _TAKEN) -> tuple[str, ...]:
    return tuple(word for option in options if option.name not in taken for word in option.words)


def _is_ordinary(path: str, source: str) -> bool:
    if path == "-" or path.startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return False
    if os.path.exists(path) and (not os.path.isfile(path) or os.path.samefile(path, source)):
        return False
    return os.access(f"{os.path.dirname(path) or '.'}/", os.W_OK)
