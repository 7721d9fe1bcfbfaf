"""The private store: sealed entries in a private folder. A fault here never fails a compile.

Each entry is one file, "<key>.<shelf>", whose modification time is when it was last used.
"""

import enum
import errno
import os
from collections import Counter
from typing import Any

from identity import settings
from identity.cache import envelope
from identity.cache.envelope import Damaged, Entry
from identity.cache.local.directory import PrivateDirectory
from identity.cache.local.locks import Lock
from identity.cache.local.lru import Memory
from identity.errors import StoreError, warn
from identity.files import FileHashes, Stamp
from identity.records import digest, record


class Shelf(enum.StrEnum):
    ARTIFACT = "artifact"  # compiled code with its inputs
    INDEX = "index"  # the keys that were built for a request, or under a name
    WITNESS = "witness"  # file stamps that lead straight to a key
    HASH = "hash"  # the content hash of a big file
    TALLY = "tally"  # the counters


@record("identity.store-slot")
class _Slot:
    shelf: Shelf
    subject: Any


def slot(shelf: Shelf, *subject: object) -> str:
    """The key under which the store keeps a note about `subject`."""
    return digest(_Slot(shelf, subject))


class Store:
    def __init__(self, path: str | None) -> None:
        """With no path, or one that is refused (see `problem`), it keeps nothing on disk."""
        self.path = path
        self.memory = Memory()
        self.hashes = FileHashes(self)
        # Not yet on disk; `tally.settle` takes them there.
        self.counts: Counter[str] = Counter()
        self.used: set[tuple[Shelf, str]] = set()
        self.directory: PrivateDirectory | None = None
        self.problem: str | None = None
        self.reopen()

    def reopen(self) -> None:
        """Try again if the folder was refused, or has been removed since it was opened."""
        if self.path is None or (self.directory and not self.directory.was_removed()):
            return
        self.directory = self.problem = None
        try:
            self.directory = PrivateDirectory(self.path)
        except StoreError as error:
            self.problem = str(error)
        except OSError as error:
            self.problem = self._explain(error)

    def require(self) -> PrivateDirectory:
        """The folder, for commands whose whole job is the store. Raises StoreError."""
        self.reopen()
        if self.directory is None:
            raise StoreError(f"the cache cannot be used: {self.problem or 'it is turned off'}")
        return self.directory

    def get(self, shelf: Shelf, key: str) -> Entry | None:
        """The entry, if it is there and whole."""
        try:
            if self.directory:
                return envelope.unseal(self.directory.read(f"{key}.{shelf}"), key)
        except FileNotFoundError:
            pass
        except Damaged:
            self.counts["damaged"] += 1
        except OSError:
            self.counts["io-errors"] += 1
        return None

    def put(self, shelf: Shelf, entry: Entry) -> bool:
        """Whether it was stored. Only the loss of an artifact is worth a warning."""
        problem = self.problem
        try:
            if self.directory:
                data = envelope.seal(entry)
                durable = shelf in (Shelf.ARTIFACT, Shelf.INDEX)
                self.directory.publish(f"{entry.key}.{shelf}", data, durable=durable)
                self.counts["bytes"] += len(data) * (shelf is not Shelf.TALLY)
                return True
        except StoreError as error:
            problem = str(error)
        except FileNotFoundError:  # the cache was cleared under us
            pass
        except OSError as error:
            self.counts["io-errors"] += shelf is Shelf.ARTIFACT
            problem = self._explain(error)
        if problem and shelf is Shelf.ARTIFACT:
            warn(f"compiled kernels are not being saved: {problem}", once=("store", self.path))
        return False

    def note(self, shelf: Shelf, key: str, value: Any) -> bool:
        return self.put(shelf, Entry(key, shelf, value))

    def noted(self, shelf: Shelf, key: str) -> Any:
        if not (entry := self.get(shelf, key)):
            return None
        self.used.add((shelf, key))
        return entry.metadata

    def evict(self, key: str) -> None:
        self.memory.forget(key)
        try:
            if self.directory:
                self.directory.remove(f"{key}.{Shelf.ARTIFACT}")
        except OSError:
            self.counts["io-errors"] += 1

    def lock(self, key: str, timeout: float | None = None) -> Lock:
        if timeout is None:
            timeout = settings.seconds("IDENTITY_LOCK_TIMEOUT", 600)
        return Lock(self.directory, key, timeout)

    def recall(self, stamp: Stamp) -> str | None:
        sha256: str | None = self.noted(Shelf.HASH, slot(Shelf.HASH, stamp))
        return sha256

    def remember(self, stamp: Stamp, sha256: str) -> None:
        self.note(Shelf.HASH, slot(Shelf.HASH, stamp), sha256)

    def _explain(self, error: OSError) -> str:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some space" if full else "make it a writable folder"
        return f"{self.path}: {error.strerror}; {remedy}, or set IDENTITY_CACHE_DIR to another"


_stores: dict[str, Store] = {}


def current() -> Store:
    """The store that the environment names now. A relative path is resolved once."""
    path = settings.text("IDENTITY_CACHE_DIR") or os.path.join(
        settings.text("XDG_CACHE_HOME") or "~/.cache", "identity"
    )
    if path not in _stores:
        _stores.setdefault(path, Store(os.path.abspath(os.path.expanduser(path))))
    return _stores[path]


def for_compiling() -> Store:
    return Store(None) if settings.flag("IDENTITY_NO_CACHE") else current()


def opened() -> list[Store]:
    return list(_stores.values())


def _start_afresh_in_child() -> None:
    for store in _stores.values():
        store.counts.clear()  # the parent reports these
        store.memory.after_fork()


os.register_at_fork(after_in_child=_start_afresh_in_child)
