"""What the host compiler really runs, which a wrapper or a specs file can choose."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from identity.toolchain import programs


class Preprocessor(NamedTuple):
    command: list[str]  # cc1plus and its flags, with no source; empty for a compiler other than GCC
    is_indirect: bool  # something other than GCC's own driver had a say in that


def preprocessor(
    command: Sequence[str], environment: Mapping[str, str], directory: str = ""
) -> Preprocessor:
    report = programs.run([*command, "-###", "/dev/null"], environment, directory)[1]
    if not (line := re.search(r'^ (?:"[^"]*/cc1plus"|\S*cc1plus) .*', report, re.MULTILINE)):
        return Preprocessor([], is_indirect=False)
    words = shlex.split(line[0])
    words.remove("/dev/null")
    is_plain = report.startswith(f"Using built-in specs.\nCOLLECT_GCC={command[0]}\n")
    return Preprocessor(words, is_indirect=not is_plain or _is_script(command[0]))


def _is_script(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False
