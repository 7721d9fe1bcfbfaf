"""One lock for each key, between threads and processes alike.

A lock is one byte of the store's single, empty lock file, held through an open file description.
So the OS releases it when its holder dies, and there is never a lock to clean up. Locks only save
work: where they cannot be had, everything stays correct.
"""

import contextlib
import errno
import fcntl
import os
import struct
import time

from identity import settings
from identity.cache.local.directory import PrivateDirectory

LOCK_FILE = "identity.lock"

_descriptors: dict["Lock", int] = {}


def usual_timeout() -> float:
    return settings.seconds("IDENTITY_LOCK_TIMEOUT", 600)


class Lock:
    """Waits up to `timeout` seconds on entry, and then goes on; `timed_out` tells."""

    def __init__(self, directory: PrivateDirectory | None, key: str, timeout: float) -> None:
        self._directory = directory
        self._byte = int(key[:15], 16)
        self._timeout = timeout
        self.timed_out = False
        self.error: OSError | None = None  # why no lock can be had here

    def __enter__(self) -> "Lock":
        try:
            if self._directory:
                _descriptors[self] = self._directory.create(LOCK_FILE)
                self._wait(_descriptors[self])
        except OSError as error:  # The store is read-only, or its file system has no locks.
            self.error = error
            self.release()
        except BaseException:
            self.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        if (descriptor := _descriptors.pop(self, None)) is not None:
            # Closing is not enough if C code forked, which our fork hook does not see.
            with contextlib.suppress(OSError):
                self._set(descriptor, fcntl.F_UNLCK)
            os.close(descriptor)

    def _wait(self, descriptor: int) -> None:
        deadline, pause = time.monotonic() + self._timeout, 0.001
        while not self.timed_out:
            try:
                return self._set(descriptor, fcntl.F_WRLCK)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    raise
            self.timed_out = time.monotonic() >= deadline
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        return None

    def _set(self, descriptor: int, state: int) -> None:
        flock = struct.pack("hhqqi4x", state, os.SEEK_SET, self._byte, 1, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, flock)


def _forget_in_child() -> None:
    """A forked worker would otherwise keep its parent's lock alive after the parent's death."""
    while _descriptors:
        os.close(_descriptors.popitem()[1])


os.register_at_fork(after_in_child=_forget_in_child)
