"""What the host compiler really runs, which a wrapper or a file of settings can choose."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from identity.toolchain import programs

_FRONT_END = re.compile(r'^ (?:"[^"]*/cc1plus"|\S*cc1plus|"[^"]*" "-cc1") .*', re.MULTILINE)
# Clang names the working directory in these, and neither matters to what we ask it.
_DIRECTORY = re.compile(r'"-f(?:debug|coverage)-compilation-dir(?:=|" ")[^"]*"')
# Clang and GNU as are small programs, whose work is done in these libraries.
_LIBRARY = re.compile(r"^\s*(libclang-cpp|libLLVM|libbfd|libopcodes)\S* => (/.*) \(", re.MULTILINE)


class Preprocessor(NamedTuple):
    command: list[str]  # cc1plus or `clang -cc1`, with no source; empty for any other compiler
    is_wrapped: bool = False  # a program other than the compiler's own driver had a say in that
    settings: Sequence[str] = ()  # the files that had: GCC's specs, or Clang's configuration

    @property
    def is_clang(self) -> bool:
        return "-cc1" in self.command


def preprocessor(
    command: Sequence[str], environment: Mapping[str, str], directory: str = ""
) -> Preprocessor:
    report = _dry_run(command, environment, directory)
    if not (line := _FRONT_END.search(report)):
        return Preprocessor([])
    words = shlex.split(line[0])
    words.remove("/dev/null")
    if "-cc1" in words:
        is_plain = os.path.realpath(words[0]) == os.path.realpath(command[0])
    else:
        is_plain = f"\nCOLLECT_GCC={command[0]}\n" in report
    settings = re.findall(r"^(?:Reading specs from|Configuration file:) (.*)", report, re.MULTILINE)
    return Preprocessor(words, not is_plain or _is_script(command[0]), settings)


def object_steps(host: str, environment: Mapping[str, str]) -> list[list[str]]:
    """The commands that would make an object. With -pipe they name no temporary file."""
    report = _dry_run([host, "-c", "-pipe", "-x", "c++", "-o", "/dev/null"], environment)
    return [shlex.split(line) for line in re.findall(r"^ [^(].*", report, re.MULTILINE)]


def assembler(host: str, environment: Mapping[str, str]) -> str | None:
    """The last program that runs for an object. Clang is usually its own assembler."""
    steps = object_steps(host, environment)
    return shutil.which(steps[-1][0], path=environment.get("PATH")) if steps else None


def libraries(program: str, environment: Mapping[str, str]) -> dict[str, str]:
    if not (ldd := shutil.which("ldd") or shutil.which("ldd", path=os.defpath)):
        return {}
    return dict(_LIBRARY.findall(programs.run([ldd, program], environment)[1]))


def looks_at(host: str, environment: Mapping[str, str]) -> list[str]:
    """The paths at which a new file would have the driver run another program, or other flags."""
    report = programs.run([host, "-print-search-dirs"], environment)[1]
    folders = ":".join(re.findall(r"^(?:install|programs): =?(.*)", report, re.MULTILINE))
    paths = [
        f"{folder}/{name}" for folder in folders.split(":") for name in ("cc1plus", "as", "specs")
    ]
    # Clang takes the C++ library of the newest GCC, and looks for a file of settings beside itself.
    gccs = re.findall(r"GCC installation: (.*)/", _dry_run([host, "-v"], environment))
    return [*paths, *gccs, *([os.path.dirname(os.path.realpath(host))] if gccs else [])]


def _dry_run(command: Sequence[str], environment: Mapping[str, str], directory: str = "") -> str:
    report = programs.run([*command, "-###", "/dev/null"], environment, directory)[1]
    return _DIRECTORY.sub("", report)


def _is_script(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False
