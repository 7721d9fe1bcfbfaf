"""Temporary folders, and clearing those that a killed process left behind.

A folder's maker holds a lock on it, which the OS releases however the maker ends. A lock may not
be seen from another machine, so the folder's name says which machine made it.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from identity import forks, settings
from identity.errors import ToolchainError, is_the_callers
from identity.toolchain.placement import working_directory

# nvcc pastes paths into shell commands, and quotes them badly.
UNSAFE_IN_PATH = re.compile(r"""[$`\n"'\\,]""")

_USUAL = ("/tmp", "/var/tmp", "/dev/shm")
_NAME = re.compile(r"identity-([0-9a-f]{8}|kept)-[0-9a-f]{16}")
_ABANDONED_AFTER = 24 * 3600  # for a folder whose lock cannot tell

_in_use: set[Path] = set()
_making = threading.RLock()  # A signal handler may compile while its thread holds this.
_REMOVALS = 5


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    """An empty, private folder. Raises ToolchainError if it cannot be made or written."""
    try:
        with forks.delayed(), _making:
            path, descriptor = _locked_folder()
            _in_use.add(path)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)
            _in_use.discard(path)
            os.close(descriptor)
    except OSError as error:
        if is_the_callers(error):
            raise
        raise ToolchainError(f"a temporary file cannot be written; see TMPDIR: {error}") from error


def remove_all() -> None:
    """For a process that is about to end without waiting for its other threads."""
    _making.acquire()  # It stays taken, so that no thread makes another folder.
    # A thread or its program may write a file while a folder is removed, which then stays.
    for path in [*_in_use.copy()] * _REMOVALS:
        shutil.rmtree(path, ignore_errors=True)


def keep(name: str, data: bytes) -> Path:
    """A file that stays for a day, for the user to look at. Raises OSError."""
    path = _make("kept") / name
    path.write_bytes(data)
    return path


def clear_abandoned() -> None:
    for parent in _parents()[:1]:
        with contextlib.suppress(OSError):
            for match in filter(None, map(_NAME.fullmatch, os.listdir(parent))):
                with contextlib.suppress(OSError):
                    _clear(f"{parent}/{match[0]}", made_here=match[1] == _machine())


def _clear(path: str, *, made_here: bool) -> None:
    descriptor = _open(path)
    try:
        status = os.fstat(descriptor)
        is_old = status.st_mtime < time.time() - _ABANDONED_AFTER
        is_free = _lock(descriptor, fcntl.LOCK_NB)
        if status.st_uid == os.geteuid() and ((made_here and is_free) or is_old):
            shutil.rmtree(path, ignore_errors=True)
    finally:
        os.close(descriptor)


def _locked_folder() -> tuple[Path, int]:
    # Another process can clear a new folder in the moment before it is locked.
    while True:
        path = _make(_machine())
        with contextlib.suppress(FileNotFoundError):
            descriptor = _open(path)
            _lock(descriptor)
            if path.exists():
                return path, descriptor
            os.close(descriptor)


def _make(label: str) -> Path:
    failure = OSError(errno.ENOENT, "there is no temporary folder")
    for parent in _parents():
        path = Path(parent, f"identity-{label}-{os.urandom(8).hex()}")
        try:
            path.mkdir(0o700)
            return path
        except OSError as error:
            failure = error
    raise failure


def _parents() -> list[str]:
    """The usable temporary folders, best first. tempfile's one choice can vanish later."""
    chosen = getattr(sys.modules.get("tempfile"), "tempdir", None), settings.text("TMPDIR")
    paths = (os.path.join(working_directory(), path) for path in (*chosen, *_USUAL) if path)
    usable = (path for path in paths if os.path.isabs(path) and os.access(path, os.W_OK))
    return [path for path in map(os.path.realpath, usable) if not UNSAFE_IN_PATH.search(path)]


def _open(path: str | Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _lock(descriptor: int, flags: int = 0) -> bool:
    """Whether the lock was got. It is not if it is taken, or the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
    except OSError:
        return False
    return True


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"
