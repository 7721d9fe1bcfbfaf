"""What nvcc would have left: its output, its dependency file and its warnings."""

import contextlib
import os
import re
from collections.abc import Mapping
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
    """The paths that plain nvcc would list. `respelt` leads from our paths back to the user's.

    Its entry for "" goes before any other relative path.
    """
    headers: dict[str, bool] = {}
    for name, is_system in (artifact.included or {}).items():
        path = locate(name, artifact.roots)
        if not path.startswith("/"):
            ours = next((ours for ours in respelt if f"{path}/".startswith(f"{ours}/")), "")
            path = respelt.get(ours, "") + path.removeprefix(ours)
        # GCC prefers the real path of a system header, where that is shorter. ninja needs that,
        # as it drops "link/.." from a path.
        if is_system and is_gcc:
            folder, _, file = path.rpartition("/")
            real = f"{_real(folder)}/{file}"
            path = real if len(real) < len(path) else path
        headers[path] = is_system and headers.get(path, True)
    return headers


@cache
def _real(folder: str) -> str:
    """os.path.realpath, with one system call for a folder whose parent is known."""
    parent, _, name = folder.rpartition("/")
    if not parent or name in ("", ".", "..") or os.path.islink(folder):
        return os.path.realpath(folder)
    return f"{_real(parent)}/{name}"


def log_for(log: str, variables: Mapping[str, str]) -> bytes:
    """GCC's quotation marks are those of the caller's locale."""
    locale = next(filter(None, map(variables.get, ("LC_ALL", "LC_CTYPE", "LANG"))), "")
    is_unicode = re.search("utf-?8", locale, re.IGNORECASE)
    return (log if is_unicode else re.sub("[\u2018\u2019]", "'", log)).encode()
