"""Knowing that a file is still the one that was checked.

A content hash is remembered for as long as its file provably has not changed. A folder is held by
descriptor, since whoever may write to its parent can put another in its place.
"""

import contextlib
import errno
import fcntl
import hashlib
import io
import os
import stat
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

_MAX_LINKS = 40  # as in Linux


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


def open_folder(path: str) -> tuple[int, bool]:
    """A descriptor of the folder at an absolute path, which is made if it is missing.

    With it comes whether the folder is *exposed*: others could replace it, or what is in it.
    Raises OSError, also for a link that another user may have planted, since that could lead to
    any folder of this user's.
    """
    trusted, names, links = (0, os.geteuid()), path.split("/")[::-1], 0
    is_exposed = is_public = False
    with contextlib.ExitStack() as opened:
        opened.callback(os.close, here := (root := os.open("/", os.O_PATH)))
        while True:
            folder = os.fstat(here)
            is_exposed |= folder.st_uid not in trusted
            is_exposed |= bool(folder.st_mode & 0o022) and not folder.st_mode & stat.S_ISVTX
            is_public |= bool(folder.st_mode & stat.S_IWOTH)
            if not any(names):
                return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=here), is_exposed
            name = names.pop() or "."
            opened.callback(os.close, found := _step(here, name, 0o775 if any(names) else 0o700))
            if not stat.S_ISLNK((link := os.fstat(found)).st_mode):
                here = found
            elif (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            elif _is_in_proc(link):  # Such a link leads to a descriptor, and not to a name.
                opened.callback(os.close, here := os.open(name, os.O_PATH, dir_fd=here))
            elif link.st_uid not in trusted and (is_public or not any(names)):
                raise OSError(errno.EACCES, f"{name} is a link that another user made")
            else:
                is_exposed |= link.st_uid not in trusted
                target = os.readlink("", dir_fd=found)
                names += target.split("/")[::-1]
                here = root if target.startswith("/") else here


def path_through(descriptor: int) -> str | None:
    """A path to a held folder however it is renamed, which this user's programs can follow.

    It lasts as long as the descriptor. None if there is no /proc, or it is closed to them.
    """
    with contextlib.suppress(OSError):
        descriptors = f"/proc/{os.readlink('/proc/self')}/fd"
        if os.stat(descriptors).st_uid == os.geteuid():
            return f"{descriptors}/{descriptor}"
    return None


def _step(parent: int, name: str, mode: int) -> int:
    """A descriptor of the folder or link `name`. It is made a folder if it is missing."""
    flags = os.O_PATH | os.O_NOFOLLOW
    try:
        # Without O_DIRECTORY, a home that is mounted on demand would not be.
        return os.open(name, flags | os.O_DIRECTORY, dir_fd=parent)
    except FileNotFoundError:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, mode, dir_fd=parent)
    except NotADirectoryError:
        pass
    return os.open(name, flags, dir_fd=parent)


def _is_in_proc(status: os.stat_result) -> bool:
    return os.path.islink("/proc/self") and status.st_dev == os.lstat("/proc/self").st_dev
