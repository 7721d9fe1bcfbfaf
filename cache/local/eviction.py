"""Removing entries and abandoned temporary files from the store."""

import time
from typing import NamedTuple

from identity.cache.local.directory import PrivateDirectory
from identity.cache.local.entries import File, files

# No write takes this long, so its writer is dead.
_ABANDONED_AFTER = 3600


class Removal(NamedTuple):
    entries: int  # artifacts
    files: int
    bytes: int
    bytes_left: int


def sweep(directory: PrivateDirectory, above: int | None, down_to: int) -> Removal:
    """Remove abandoned files and, if more than `above` bytes are left, the least recently used."""
    everything, long_ago = files(directory), time.time() - _ABANDONED_AFTER
    doomed = [file for file in everything if file.temporary and file.status.st_mtime < long_ago]
    size = _size(everything) - _size(doomed)
    if above is not None and size > above:
        for file in everything:
            if size > down_to and not file.temporary:
                doomed.append(file)
                size -= file.status.st_size
    return remove(directory, doomed, everything)


def remove(directory: PrivateDirectory, doomed: list[File], everything: list[File]) -> Removal:
    for file in doomed:
        directory.remove(file.name)
    entries = sum(file.is_artifact for file in doomed)
    return Removal(entries, len(doomed), _size(doomed), _size(everything) - _size(doomed))


def _size(some: list[File]) -> int:
    return sum(file.status.st_size for file in some)
