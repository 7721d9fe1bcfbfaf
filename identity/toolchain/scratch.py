"""Temporary folders, and clearing those that a killed process left behind.

A folder's maker holds a lock on it, which the OS releases however the maker ends. A lock may not
be seen from another machine, so the folder's name says which machine made it.

Where others could replace the folder, as in an emptyDir, its path leads through our descriptor.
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
from typing import NamedTuple

from identity import forks, settings
from identity.errors import ToolchainError, is_the_callers
from identity.files import open_folder, path_through
from identity.toolchain.placement import working_directory

# nvcc pastes paths into shell commands, and quotes them badly.
UNSAFE_IN_PATH = re.compile(r"""[$`\n"'\\,]""")

_USUAL = ("/tmp", "/var/tmp", "/dev/shm")
_NAME = re.compile(r"identity-([0-9a-f]{8}|kept)-[0-9a-f]{16}")
_ABANDONED_AFTER = 24 * 3600  # for a folder whose lock cannot tell

_in_use: set["Held"] = set()
_making = threading.RLock()  # A signal handler may compile while its thread holds this.
_REMOVALS = 5


class Held(NamedTuple):
    """A temporary folder. Nobody else can make `path` lead elsewhere while `descriptor` is open."""

    path: Path
    descriptor: int
    made: Path  # where it was made

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.made.rmdir()


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    """An empty, private folder. Raises ToolchainError if it cannot be made or written."""
    try:
        with forks.delayed(), _making:
            _in_use.add(held := _locked_folder())
        try:
            yield held.path
        finally:
            held.remove()
            _in_use.discard(held)
            os.close(held.descriptor)
    except OSError as error:
        if is_the_callers(error):
            raise
        raise ToolchainError(f"a temporary file cannot be written; see TMPDIR: {error}") from error


def remove_all() -> None:
    """For a process that is about to end without waiting for its other threads."""
    _making.acquire()  # It stays taken, so that no thread makes another folder.
    # A thread or its program may write a file while a folder is removed, which then stays.
    for held in [*_in_use.copy()] * _REMOVALS:
        held.remove()


def keep(name: str, data: bytes) -> Path:
    """A file that stays for a day, for the user to look at. Raises OSError."""
    held = make("kept")
    try:
        (held.path / name).write_bytes(data)
        return held.path.resolve() / name
    finally:
        os.close(held.descriptor)


def clear_abandoned() -> None:
    for parent in _parents()[:1]:
        with contextlib.suppress(OSError):
            for match in filter(None, map(_NAME.fullmatch, os.listdir(parent))):
                with contextlib.suppress(OSError):
                    _clear(f"{parent}/{match[0]}", made_here=match[1] == _machine())


def _clear(path: str, *, made_here: bool) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(descriptor)
        used = status.st_mtime
        with contextlib.suppress(FileNotFoundError):  # An exposed folder has its files in this one.
            used = os.stat(os.path.basename(path), dir_fd=descriptor).st_mtime
        is_old = used < time.time() - _ABANDONED_AFTER
        is_free = _lock(descriptor, fcntl.LOCK_NB)
        is_abandoned = (made_here and is_free) or (is_old and is_free is not False)
        if status.st_uid == os.geteuid() and is_abandoned:
            shutil.rmtree(path, ignore_errors=True)
    finally:
        os.close(descriptor)


def _locked_folder() -> Held:
    # Another process can clear a new folder in the moment before it is locked.
    while True:
        held = make(_machine())
        _lock(held.descriptor)
        if held.path.exists():
            return held
        os.close(held.descriptor)


def make(label: str) -> Held:
    """An empty, private folder, which the caller removes. Raises OSError."""
    failure = OSError(errno.ENOENT, "there is no temporary folder")
    for parent in _parents():
        try:
            return _hold(Path(parent, f"identity-{label}-{os.urandom(8).hex()}"))
        except OSError as error:
            failure = error
    raise failure


def _hold(made: Path) -> Held:
    descriptor, is_exposed = open_folder(str(made))
    if not (is_exposed and (through := path_through(descriptor))):
        return Held(made, descriptor, made)
    # The descriptor's number will be used again, and this name will not.
    held, status = Held(Path(through, made.name), descriptor, made), os.fstat(descriptor)
    try:
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise OSError(errno.EACCES, f"{made} is not private")
        # If it has been cleared already, the caller finds it missing.
        with contextlib.suppress(FileNotFoundError):
            held.path.mkdir(0o700)
    except OSError:
        os.close(descriptor)
        with contextlib.suppress(OSError):
            made.rmdir()
        raise
    return held


def _parents() -> list[str]:
    """The usable temporary folders, best first. tempfile's one choice can vanish later."""
    chosen = getattr(sys.modules.get("tempfile"), "tempdir", None), settings.text("TMPDIR")
    paths = (os.path.join(working_directory(), path) for path in (*chosen, *_USUAL) if path)
    usable = (path for path in paths if os.path.isabs(path) and os.access(path, os.W_OK))
    return [path for path in map(os.path.realpath, usable) if not UNSAFE_IN_PATH.search(path)]


def _lock(descriptor: int, flags: int = 0) -> bool | None:
    """Whether the lock was got; None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"
