"""Whether a store can take another entry, found by trying. No counter and no entry is touched."""

import contextlib
import errno
import os
import resource

from identity.cache.envelope import Damaged
from identity.cache.local import counters
from identity.cache.local.directory import PrivateDirectory
from identity.cache.local.entries import EntryType
from identity.cache.local.locks import LOCK_FILE, Lock

# An ordinary kernel with its manifest is about this large.
_ENTRY_BYTES = 64 << 10
_ENTRY = f"an entry of {_ENTRY_BYTES >> 10} KiB"
# A compile saves an artifact, two indexes and a witness, and each of them takes an inode.
_SIZES = (_ENTRY_BYTES, 1, 1, 1)


def write_problem(directory: PrivateDirectory) -> str | None:
    """Why a new kernel would not be kept; None if it would."""
    if 0 < (cap := counters.size_cap()) < _ENTRY_BYTES:
        return f"IDENTITY_CACHE_SIZE is {cap} bytes, too little for {_ENTRY}"
    try:
        with contextlib.ExitStack() as written:
            for size in _SIZES:
                # Others ignore a temporary file, and sweep it away should this process be killed.
                name = f"{_random_key()}.{EntryType.ARTIFACT}.{os.urandom(8).hex()}.tmp"
                written.callback(directory.remove, name)
                try:
                    directory.publish(name, os.urandom(size), durable=size == _ENTRY_BYTES)
                    directory.read(name)
                except FileNotFoundError:  # The store was cleared meanwhile.
                    return None
                except OSError as error:
                    return f"writing {_ENTRY} failed: {error.strerror}{_limit(directory, error)}"
    except OSError as error:
        return f"writing {_ENTRY} failed: {error.strerror}"
    except Damaged as error:
        return f"an entry that was just written would not be served, as {error}"
    return None


def lock_problem(directory: PrivateDirectory) -> str | None:
    """Why no lock can be had; None if one can."""
    with Lock(directory, _random_key(), timeout=0) as lock:
        return f"{LOCK_FILE}: {lock.error.strerror}" if lock.error else None


def _random_key() -> str:
    return os.urandom(32).hex()


def _limit(directory: PrivateDirectory, error: OSError) -> str:
    """The limit that was reached, where the system's own message would mislead."""
    if error.errno == errno.ENOSPC and directory.is_out_of_inodes():
        return " (its file system has no inodes left)"
    largest = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if error.errno == errno.EFBIG and largest != resource.RLIM_INFINITY:
        return f" (ulimit -f allows {largest} bytes)"
    return ""
