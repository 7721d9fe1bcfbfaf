"""A folder that only this user can touch, held by descriptor so that it cannot be swapped."""

import contextlib
import os
import shlex
import stat
import weakref
from collections.abc import Iterator

from identity.cache.envelope import MAX_BYTES, Damaged
from identity.errors import StoreError
from identity.files import open_folder

_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


# When Kubernetes mounts a volume for a pod's fsGroup, it gives a private folder this mode.
_REMOUNTED = 0o2770


class PrivateDirectory:
    def __init__(self, path: str, *, marker: str | None = None) -> None:
        """Open or create it. Raises StoreError, with the remedy, if others could write to it.

        Give a `marker` if the user chose the path. It may then be a volume, inside which this user
        gets a folder. It may also be a group's folder, which we leave open unless it is empty or
        has a file of that name.
        """
        status = self._open(path)
        if marker and _is_volume(path, status):
            status, marker = self._open(os.path.join(path, own_name())), None
        if status.st_uid != os.geteuid():
            raise StoreError(
                f"{self.path} belongs to another user (uid {status.st_uid}); "
                "set IDENTITY_CACHE_DIR to a folder of your own"
            )
        # What a group may have written to is never served, since `read` checks each file's mode.
        self.was_remounted = self._is_remounted(status, marker)
        if status.st_mode & 0o077:
            # An empty folder that only its owner can write is made private, since nobody else can
            # have put anything in it. A plain mkdir leaves such a folder.
            if not self.was_remounted and (status.st_mode & 0o022 or os.listdir(self._fd)):
                mode, quoted = stat.S_IMODE(status.st_mode), shlex.quote(self.path)
                raise StoreError(
                    f"{self.path} is open to others (mode {mode:o}); run: chmod 700 {quoted}"
                )
            os.fchmod(self._fd, 0o700)

    def _open(self, path: str) -> os.stat_result:
        self.path = path
        # While the folder is exposed, its path must not be given to anything that loads code.
        self._fd, self.is_exposed = open_folder(path)
        # The descriptor stays open at exit, because the counters are written then.
        weakref.finalize(self, os.close, self._fd).atexit = False
        return os.fstat(self._fd)

    def _is_remounted(self, status: os.stat_result, marker: str | None) -> bool:
        if (status.st_uid, stat.S_IMODE(status.st_mode)) != (os.geteuid(), _REMOUNTED):
            return False
        names = os.listdir(self._fd)
        return marker is None or marker in names or not names

    def fileno(self) -> int:
        return self._fd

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


def own_name() -> str:
    """What this user's folder is called inside one that is shared."""
    return f"identity-{os.geteuid()}"


def _is_volume(path: str, status: os.stat_result) -> bool:
    """Whether the folder was provided for others to write in, as an emptyDir or /tmp is."""
    if not status.st_mode & 0o022:
        return False
    # To root, its own folder is a volume only if nobody could have given it that mode by mistake.
    is_meant = status.st_mode & stat.S_IWOTH and status.st_mode & (stat.S_ISGID | stat.S_ISVTX)
    return (status.st_uid == 0 and bool(os.geteuid() or is_meant)) or os.path.ismount(path)


def _check_file(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise Damaged("it is not a regular file")
    if status.st_uid != os.geteuid() or status.st_mode & 0o177:
        raise Damaged("it is not this user's own with mode 600")
    if status.st_nlink > 1:
        raise Damaged("it has another name, through which it could be changed")
    if status.st_size > MAX_BYTES:
        raise Damaged(f"it is larger than {MAX_BYTES >> 20} MiB")
