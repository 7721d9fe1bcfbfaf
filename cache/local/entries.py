"""The types of entry in the store, and which files in its folder are the store's own.

Each entry is one file, "<key>.<type>", whose modification time is when it was last used.
"""

import enum
import os
import re
import stat
from typing import Any, NamedTuple

from identity.cache.local.directory import PrivateDirectory
from identity.records import digest, record


class EntryType(enum.StrEnum):
    ARTIFACT = "artifact"  # compiled code with its inputs
    INDEX = "index"  # the keys that were built for a request, or under a name
    WITNESS = "witness"  # file stamps that lead straight to a key
    HASH = "hash"  # the content hash of a big file, or what an nvcc is made of
    CHOICE = "choice"  # a tuner's winner, for the other processes of a job
    COUNTERS = "tally"  # Version 1 has this word in its file names.


@record("identity.store-slot")
class _Slot:
    shelf: EntryType  # This name is part of the digest, so it cannot change.
    subject: Any


def slot(entry_type: EntryType, *subject: object) -> str:
    """The key under which the store keeps a value about `subject`."""
    return digest(_Slot(entry_type, subject))


Files = list[tuple[EntryType, str]]

# A trial publishes under a temporary name, so its own temporary file has the suffix twice.
_OURS = re.compile(rf"([0-9a-f]{{64}})\.({'|'.join(EntryType)})(\.[0-9a-f]{{16}}\.tmp)*")


class File(NamedTuple):
    name: str
    key: str
    type: EntryType
    temporary: bool
    status: os.stat_result

    @property
    def is_artifact(self) -> bool:
        return self.type is EntryType.ARTIFACT and not self.temporary


def files(directory: PrivateDirectory) -> list[File]:
    """Everything that the store wrote, except its counters, least recently used first."""
    found = [
        File(name, match[1], EntryType(match[2]), bool(match[3]), status)
        for name, status in directory.scan()
        if (match := _OURS.fullmatch(name)) and not stat.S_ISDIR(status.st_mode)
    ]
    kept = (file for file in found if file.temporary or file.type is not EntryType.COUNTERS)
    return sorted(kept, key=lambda file: file.status.st_mtime_ns)
