"""A witness proves that a manifest still holds, with one `stat` for each header."""

import os
from functools import cache
from typing import NamedTuple

from identity.files import Stamp, stamp
from identity.headers.manifest import Reader, locate


class Witness(NamedTuple):
    files: tuple[str, ...]
    stamps: tuple[Stamp, ...]
    missing: tuple[str, ...]  # one missing folder stands for all the absent headers below it
    folders: tuple[str, ...]  # folders where a header was looked for

    def holds(self) -> bool:
        if not any(self):  # This saves a tenth of a hit, for a kernel that includes nothing.
            return True
        try:
            if tuple(map(stamp, map(os.stat, self.files))) != self.stamps:
                return False
        except OSError:
            return False
        appeared = any(os.access(path, os.F_OK) for path in self.missing)
        return not appeared and all(map(os.path.isdir, self.folders))


def witness(reader: Reader) -> Witness | None:
    """A witness to what `reader` saw; None if a file is too fresh for its stamp to be trusted."""
    seen = {locate(name, reader.roots): file for name, file in reader.seen.items()}
    stamps = {path: file.stamp for path, file in seen.items() if file}
    if not all(file.settled for file in seen.values() if file):
        return None

    @cache
    def first_missing(path: str) -> str:
        parent = os.path.dirname(path)
        return path if os.access(parent or ".", os.F_OK) or not parent else first_missing(parent)

    absent = seen.keys() - stamps.keys()
    folders = set(filter(os.path.isdir, absent))
    missing = set(map(first_missing, absent - folders))
    return Witness(tuple(stamps), tuple(stamps.values()), tuple(missing), tuple(folders))
