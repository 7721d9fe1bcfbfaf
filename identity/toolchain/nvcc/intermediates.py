"""What the files that nvcc keeps from a compile tell about it."""

import codecs
import os
import re
from pathlib import Path

# The preprocessor marks the start of a header with a 1, and that of a system header with 1 3.
_ENTERED = re.compile(rb'\n# 1 "((?!<)(?:[^"\\\n]|\\.)*)" 1( 3)?')


def ptx(folder: Path) -> bytes | None:
    """None if the device code is LTO-IR, which cannot be read."""
    if any(folder.glob("*.ltoir")):
        return None
    return b"".join(path.read_bytes() for path in sorted(folder.glob("*.ptx"))) or None


def prerequisites(folder: Path) -> frozenset[str]:
    """The files in the rules that the host compiler wrote for make."""
    rules = os.fsdecode(b"".join(path.read_bytes() for path in folder.glob("*.d")))
    words = re.findall(r"(?:\\[ \t#]|\S)+", rules.replace("\\\n", " "), re.ASCII)
    paths = (re.sub(r"\\([ \t#])", r"\1", word).replace("$$", "$") for word in set(words))
    return frozenset(p for p in paths if not p.endswith(":") and not p.startswith(f"{folder}/"))


def included(folder: Path) -> dict[str, bool]:
    """The headers that nvcc lists for make, in its order, and whether each is only a system's."""
    headers: dict[str, bool] = {}
    for path in [*sorted(folder.glob("*.cpp1.ii")), *folder.glob("*.cpp4.ii")]:
        for quoted, system in dict.fromkeys(_ENTERED.findall(path.read_bytes())):
            header = os.fsdecode(codecs.escape_decode(quoted)[0])
            headers[header] = headers.get(header, True) and bool(system)
    return {path: system for path, system in headers.items() if not path.startswith(f"{folder}/")}
