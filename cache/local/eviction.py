"""Which files in the folder are the store's own, and which of them may go."""

import os
import re
import stat
import time
from typing import NamedTuple

from identity.cache.local.directory import PrivateDirectory
from identity.cache.local.store import Shelf

_OURS = re.compile(rf"([0-9a-f]{{64}})\.({'|'.join(Shelf)})(\.[0-9a-f]{{16}}\.tmp)?")

# No write takes this long, so its writer is dead.
_ABANDONED_AFTER = 3600


class File(NamedTuple):
    name: str
    key: str
    shelf: Shelf
    temporary: bool
    status: os.stat_result


class Removal(NamedTuple):
    entries: int  # artifacts
    files: int
    bytes: int
    bytes_left: int


def files(directory: PrivateDirectory) -> list[File]:
    """Everything that the store wrote, bar its counters, least recently used first."""
    found = [
        File(name, match[1], Shelf(match[2]), bool(match[3]), status)
        for name, status in directory.scan()
        if (match := _OURS.fullmatch(name)) and not stat.S_ISDIR(status.st_mode)
    ]
    kept = (file for file in found if file.temporary or file.shelf is not Shelf.TALLY)
    return sorted(kept, key=lambda file: file.status.st_mtime_ns)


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
    entries = sum(file.shelf is Shelf.ARTIFACT and not file.temporary for file in doomed)
    return Removal(entries, len(doomed), _size(doomed), _size(everything) - _size(doomed))


def _size(some: list[File]) -> int:
    return sum(file.status.st_size for file in some)
