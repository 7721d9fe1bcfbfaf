"""What every toolchain is asked, and what it answers."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from identity.artifacts import Kind
from identity.findings import Finding
from identity.headers.manifest import Reader
from identity.libraries import Binary
from identity.records import incidental, label, record


@record("identity.compiler")
class Compiler:
    name: str = label()
    parts: tuple[Binary, ...]  # every library and program that shapes the output
    environment: Mapping[str, str]  # the variables that it reads, where they are set
    version: str = incidental()
    found_by: str = incidental()  # why this one was chosen

    @property
    def known(self) -> bool:
        return all(part.sha256 for part in self.parts)


class Job(NamedTuple):
    """One compile. Only `roots`, `directory` and `pwd` say where anything is."""

    headers: Mapping[str, bytes]  # in memory
    source: bytes  # no byte-order mark and LF line ends, or Tile IR
    name: str  # never an absolute path
    arch: str
    kind: Kind
    options: tuple[str, ...]  # as the user gave them, less the include folders
    names: tuple[str, ...]  # C++ name expressions
    roots: tuple[str, ...]  # the source's folder ("" is the working one), then the include path
    has_other_paths: bool = False  # as the toolchain has
    seed: int = 0  # for the names that the compiler would otherwise draw at random
    directory: str = ""  # where the compiler runs; if empty, wherever this process is then
    pwd: str = ""  # the name by which the compiler knows that folder
    hide_paths: bool = False  # compile with a value for __FILE__ that no constant can depend on
    # The options name the targets, as on nvcc's command line, and `arch` is only a label.
    is_command: bool = False
    threads: tuple[str, ...] = ()  # options that change only how long the compile takes
    place: str = ""  # tells an object from an equal one that may be linked with it

    def hashable(self) -> tuple[object, ...]:
        return tuple(self.headers.items()), self[1:]


class Analysis(NamedTuple):
    findings: tuple[Finding, ...]  # why the job may not be cached; empty if it may
    uses_paths: bool = False  # __FILE__ or its like is reached, by code that may compute with it
    line_names: frozenset[str] = frozenset()  # the file names in #line directives
    probed: frozenset[str] = frozenset()  # the header names that __has_include asks about


class Output(NamedTuple):
    data: bytes
    log: str
    symbols: Mapping[str, str]  # name expression -> mangled name
    read: frozenset[str] | None = None  # the headers it opened, if the compiler tells
    # The PTX that `data` was made from, in which paths can be read. It is None for LTO-IR.
    ptx: bytes | None = b""
    findings: tuple[Finding, ...] = ()  # why this run of the compiler cannot be vouched for
    # For a command: the headers of its dependency file, and whether each is a system header.
    included: Mapping[str, bool] | None = None
    names_place: bool = False  # the job's `place` is in the names of its symbols


def changed_during_compile(path: str) -> Finding:
    message = "the files changed while the compiler ran"
    return Finding("changed-during-compile", message, path, remedy="Compile again.")


class Toolchain(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def compiler(self) -> Compiler:
        """The first use may hash large files, so a miss puts it off until the compiler runs."""

    @property
    def has_other_paths(self) -> bool:
        """Whether a variable or a wrapper may give it paths that the job does not show."""

    @property
    def kinds(self) -> tuple[Kind, ...]: ...

    @property
    def include_dirs(self) -> tuple[str, ...]:
        """The toolkit's own headers, which are searched after the user's."""

    def architectures(self) -> tuple[int, ...]:
        """The compute capabilities that it knows, ascending: 75, 80 and so on."""

    def analyse(self, job: Job, reader: Reader) -> Analysis:
        """Look, through `reader`, at every path that can affect the job.

        Runs on another thread while `compile` does. A source that is wrong or cannot be bounded
        gives findings, never an exception.
        """

    def compile(self, job: Job) -> Output:
        """Raises CompileError if the source is at fault, ToolchainError if the tool is."""


# With `hide_paths`, HIDDEN_PATH stands for a path. It joins other literals as a path would, but it
# has no size and no content at compile time. Code that needs either fails to compile, and device
# code that uses it calls a function that the real output lacks.
# A macro can still turn it into text. It is longer than paths are, so that such a use shows too.
_SUFFIX = "_identity_path" + "x" * 300
HIDDEN_PATH = f'""{_SUFFIX}'
HIDDEN_PATH_DECLARATION = (
    b'extern "C++" __attribute__((host)) __attribute__((device)) '
    b"const char (&operator %s(const char*, decltype(sizeof 0)))[];\n" % HIDDEN_PATH.encode()
)
