"""nvcc's own command line, and its options files."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from identity.errors import InputError
from identity.headers.manifest import Unreadable, read_file
from identity.toolchain import tracked_options

FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
HOST_COMPILER = ("-ccbin", "--compiler-bindir")
NO_TARGET = "nvcc's default"

# The long names of the options that we act on.
_SHORT_NAMES = {
    "compile": "c",
    "device-c": "dc",
    "device-w": "dw",
    "output-file": "o",
    "include-path": "I",
    "options-file": "optf",
    "threads": "t",
    "gpu-architecture": "arch",
    "gpu-code": "code",
    "generate-code": "gencode",
    "preprocess": "E",
    "generate-dependencies": "M",
    "generate-nonsystem-dependencies": "MM",
    "generate-dependencies-with-compile": "MD",
    "generate-nonsystem-dependencies-with-compile": "MMD",
    "generate-dependency-targets": "MP",
    "dependency-output": "MF",
    "dependency-target-name": "MT",
}
_WITH_VALUE = {"o", "I", "optf", "MF", "MT"} | {
    name[:-1] for name in tracked_options.NVCC if name.endswith("=")
}
_ATTACHED = re.compile(r"-([DUIL]|O(?!fc)|t(?=\d))=?(.+)", re.DOTALL)
# nvcc reads a backslash in its own way, and a quoted comma may or may not divide a list.
_PLAIN_FILE = re.compile(r'(?:[^"\\]|"[^"\\,\n]+")*')
_MAX_NESTING = 8


class ShellSyntax(InputError):
    """nvcc would hand a part of an argument to a shell."""


class Option(NamedTuple):
    name: str  # without dashes, and the short one where we act on it; empty for an input file
    value: str | None
    words: tuple[str, ...]  # as they were given


def flags_in(variables: Mapping[str, str]) -> list[str]:
    """The words that these variables add to every command."""
    return " ".join(variables.get(name, "") for name in FLAG_VARIABLES).split()


def parse(words: Sequence[str], depth: int = 0) -> Iterator[Option]:
    """An options file gives way to its options, unless we cannot be sure how nvcc reads it."""
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("-"):
            yield Option("", word, (word,))
            continue
        name, equals, value = word.lstrip("-").partition("=")
        name = _SHORT_NAMES.get(name, name) or word
        if name not in _WITH_VALUE and (match := _ATTACHED.fullmatch(word)):
            option = Option(match[1], match[2], (word,))
        elif name in _WITH_VALUE and not equals and (following := next(remaining, None)):
            option = Option(name, following, (word, following))
        else:
            option = Option(name, value if equals else None, (word,))
        inside = _words_in(option.value) if option.name == "optf" and option.value else None
        yield from [option] if inside is None or depth > _MAX_NESTING else parse(inside, depth + 1)


def without_files(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(word for option in parse(words) for word in option.words)


def without_threads(words: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The other options, and then --threads, which changes no output."""
    others, threads = list[str](), list[str]()
    for option in parse(words):
        is_threads = option.name == "t" and str(option.value).isdigit()
        (threads if is_threads else others).extend(option.words)
    return tuple(others), tuple(threads)


def targets(words: Sequence[str]) -> str:
    """The targets that these options name, as a label such as "sm_80,sm_90"."""
    options = list(parse(words))

    def values(name: str) -> list[str]:
        return [option.value or "" for option in options if option.name == name]

    codes = [*values("code"), *(value.partition("code=")[2] for value in values("gencode"))]
    named = codes if values("code") else [*values("arch"), *codes]
    return ",".join(dict.fromkeys(re.findall(r"[\w-]+", " ".join(named)))) or NO_TARGET


def _words_in(paths: str) -> list[str] | None:
    try:
        files = [read_file(path) for path in paths.split(",")]
    except Unreadable:
        return None
    text = os.fsdecode(b"\n".join(file.data for file in files if file))
    if not all(files) or not _PLAIN_FILE.fullmatch(text):
        return None
    return [word.replace('"', "") for word in re.findall(r'(?:"[^"]*"|[^\s"])+', text, re.ASCII)]
