"""What nvcc would have left: its output, its dependency file and its warnings."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache

from identity.cache import Artifact
from identity.headers.manifest import locate
from identity.launcher.command import Depfile


def write(path: str, data: bytes) -> None:
    """A reader sees the old file or the whole new one, however this process ends."""
    folder, _ = os.path.split(path := os.path.realpath(path))
    temporary = f"{folder}/.identity-{os.urandom(8).hex()}.tmp"
    try:
        with open(temporary, "xb") as file:
            file.write(data)
        os.rename(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def rules(depfile: Depfile, source: str, headers: Mapping[str, bool]) -> bytes:
    """The text of a dependency file. `headers` says of each whether it is a system header."""
    listed = [path for path in headers if depfile.has_system_headers or not headers[path]]
    first, *rest = (path.replace(" ", "\\ ") for path in dict.fromkeys([source, *listed]))
    text = " \\\n    ".join([f"{depfile.target} : {first}", *rest]) + "\n"
    phony = (f"\n{path}:\n" for path in rest if depfile.has_phony_targets)
    return os.fsencode(text + "".join(phony))


def headers_of(artifact: Artifact, respelt: Mapping[str, str], *, is_gcc: bool) -> dict[str, bool]:
    """The paths that plain nvcc would list. `respelt` leads from our paths back to the user's."""
    real = cache(os.path.realpath)

    def spellings() -> Iterator[tuple[str, bool]]:
        for name, is_system in (artifact.included or {}).items():
            path = locate(name, artifact.roots)
            for ours, given in respelt.items():
                if f"{path}/".startswith(f"{ours}/"):
                    path = given + path.removeprefix(ours)
                    break
            # GCC prefers the real path of a system header, where that is shorter. ninja needs that,
            # as it drops "link/.." from a path.
            if is_system and is_gcc:
                folder, _, file = path.rpartition("/")
                path = min(path, f"{real(folder or '.')}/{file}", key=len)
            yield path, is_system

    headers: dict[str, bool] = {}
    for path, is_system in spellings():
        headers[path] = is_system and headers.get(path, True)
    return headers


def log_for(log: str, variables: Mapping[str, str]) -> bytes:
    """GCC's quotation marks are those of the caller's locale."""
    locale = next(filter(None, map(variables.get, ("LC_ALL", "LC_CTYPE", "LANG"))), "")
    is_unicode = re.search("utf-?8", locale, re.IGNORECASE)
    return (log if is_unicode else re.sub("[\u2018\u2019]", "'", log)).encode()
