"""Content hashes of files, remembered for as long as a file provably has not changed."""

import fcntl
import hashlib
import io
import os
import time
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Protocol

Stamp = tuple[int, int, int, int, int]

# The ctime is what makes a stamp sound: every write moves it, and no call can set it back.
stamp: Callable[[os.stat_result], Stamp] = attrgetter(
    "st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns"
)

# File times advance in steps: a kernel tick of up to 10 ms, or as much as two seconds on a file
# system that keeps no fractions. A second write within one step leaves the stamp as it was.
TICK_NS = 11_000_000
SETTLING_NS = 25_000_000


def is_settled(status: os.stat_result, now_ns: int) -> bool:
    """Whether any write after `now_ns` is certain to change this file's stamp."""
    return status.st_ctime_ns < now_ns - SETTLING_NS - rounding_ns(status)


def rounding_ns(status: os.stat_result) -> int:
    """By how much this file's system may have rounded its times down."""
    return 2_000_000_000 if status.st_ctime_ns % 10_000_000 == 0 else 0


class HashStore(Protocol):
    """Keeps what was learnt about files for later processes."""

    def recall(self, subject: object) -> Any: ...
    def remember(self, subject: object, value: object) -> None: ...


class FileHashes:
    """Hashes big files, such as libraries and compilers, once. Safe to share between threads."""

    def __init__(self, store: HashStore | None = None) -> None:
        self._store = store
        self._known: dict[Stamp, str] = {}

    def sha256(self, path: str | os.PathLike[str]) -> str:
        """Raises OSError if the file cannot be read, or changes while it is."""
        now = time.time_ns()
        with io.FileIO(path) as file:
            status = os.fstat(file.fileno())
            before = stamp(status)
            known: str | None = self._known.get(before) or self.recall(before)
            if known:
                self._known[before] = known
                return known
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            if stamp(os.fstat(file.fileno())) != before:
                raise OSError(f"{path} changed while it was being hashed")
        if is_settled(status, now):
            self._known[before] = sha256
            self.remember(before, sha256)
        return sha256

    def recall(self, subject: object) -> Any:
        """What a process has remembered about `subject`, or None."""
        return self._store.recall(subject) if self._store else None

    def remember(self, subject: object, value: object) -> None:
        if self._store:
            self._store.remember(subject, value)


def open_aside(path: os.PathLike[str]) -> int:
    """To append, under a number that is neither stderr's nor that of the program's next file."""
    with io.FileIO(path, "ab") as file:
        lowest = min(os.sysconf("SC_OPEN_MAX"), 1024) * 7 // 8
        return fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, lowest)
