"""A folder that only this user can touch, held by descriptor so that it cannot be swapped."""

import contextlib
import os
import shlex
import stat
import weakref
from collections.abc import Iterator
from itertools import filterfalse

from identity.cache.envelope import MAX_BYTES, Damaged
from identity.errors import StoreError

_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class PrivateDirectory:
    def __init__(self, path: str, *, check_ancestors: bool = True) -> None:
        """Open or create it. Raises StoreError, with the remedy, if others could write to it."""
        self.path, real = path, os.path.realpath(path)
        for ancestor in (*_parents(path), *_parents(real)) if check_ancestors else ():
            _check_ancestor(ancestor)
        # We avoid makedirs, because under umask 0 it would make ancestors that we then refuse.
        for folder in filterfalse(os.path.exists, (*reversed(_parents(real)), real)):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700 if folder == real else 0o775)
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        # The descriptor stays open at exit, because the counters are written then.
        weakref.finalize(self, os.close, self._fd).atexit = False

        status, quoted = os.fstat(self._fd), shlex.quote(path)
        if status.st_uid != os.geteuid():
            raise StoreError(
                f"{path} belongs to another user (uid {status.st_uid}); "
                "set IDENTITY_CACHE_DIR to a folder of your own"
            )
        if status.st_mode & 0o077:
            # An empty folder that only its owner can write is made private, since nobody else can
            # have put anything in it. A plain mkdir leaves such a folder.
            if status.st_mode & 0o022 or os.listdir(self._fd):
                mode = stat.S_IMODE(status.st_mode)
                raise StoreError(
                    f"{path} is open to others (mode {mode:o}); run: chmod 700 {quoted}"
                )
            os.fchmod(self._fd, 0o700)

    def was_removed(self) -> bool:
        try:
            return os.fstat(self._fd).st_nlink == 0
        except OSError:  # On NFS, fstat fails for a folder that was removed.
            return True

    def read(self, name: str) -> bytes:
        """Raises Damaged for anything but a private, regular file with one link."""
        _check_file(os.stat(name, dir_fd=self._fd, follow_symlinks=False))
        with open(os.open(name, os.O_RDONLY | _SAFELY, dir_fd=self._fd), "rb") as file:
            status = os.fstat(file.fileno())
            _check_file(status)
            return file.read(status.st_size + 1)

    def publish(self, name: str, data: bytes, *, durable: bool) -> None:
        """Readers see the old file or the whole new one; if `durable`, after a power cut too."""
        temporary = f"{name}.{os.urandom(8).hex()}.tmp"
        try:
            with open(self.create(temporary, os.O_EXCL), "wb") as file:
                file.write(data)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            os.rename(temporary, name, src_dir_fd=self._fd, dst_dir_fd=self._fd)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(temporary)
            raise
        if durable:
            os.fsync(self._fd)

    def create(self, name: str, flags: int = 0) -> int:
        return os.open(name, os.O_RDWR | os.O_CREAT | _SAFELY | flags, 0o600, dir_fd=self._fd)

    def touch(self, name: str) -> None:
        # If the file is gone or read-only, only the order of eviction suffers.
        with contextlib.suppress(OSError):
            os.utime(name, dir_fd=self._fd, follow_symlinks=False)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._fd)

    def scan(self) -> Iterator[tuple[str, os.stat_result]]:
        # Each scan opens its own descriptor, since threads and forks would otherwise share a
        # position.
        descriptor = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._fd)
        try:
            for name in os.listdir(descriptor):
                with contextlib.suppress(FileNotFoundError):
                    yield name, os.stat(name, dir_fd=descriptor, follow_symlinks=False)
        finally:
            os.close(descriptor)

    def free_bytes(self) -> int:
        status = os.fstatvfs(self._fd)
        return status.f_bavail * status.f_frsize

    def is_out_of_inodes(self) -> bool:
        status = os.fstatvfs(self._fd)
        # A file system that has no fixed number of inodes reports a total of 0.
        return status.f_files > 0 and status.f_favail == 0


def _parents(path: str) -> list[str]:
    """Nearest first. Importing pathlib would be a twentieth of a launcher's hit."""
    parent = os.path.dirname(path)
    return [] if parent == path else [parent, *_parents(parent)]


def _check_ancestor(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
            raise StoreError(
                f"anyone may replace what is in {path}; run: chmod +t {shlex.quote(path)}, "
                "or set IDENTITY_CACHE_DIR to a folder elsewhere"
            )


def _check_file(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise Damaged("it is not a regular file")
    if status.st_uid != os.geteuid() or status.st_mode & 0o177:
        raise Damaged("it is not this user's own with mode 600")
    if status.st_nlink > 1:
        raise Damaged("it has another name, through which it could be changed")
    if status.st_size > MAX_BYTES:
        raise Damaged(f"it is larger than {MAX_BYTES >> 20} MiB")
