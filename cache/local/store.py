"""The private store: sealed entries in a private folder. A fault here never fails a compile."""

import contextlib
import errno
import os
from collections import Counter
from typing import Any

from identity import settings
from identity.cache import envelope
from identity.cache.envelope import Damaged, Entry
from identity.cache.local.directory import PrivateDirectory
from identity.cache.local.entries import EntryType, files, slot
from identity.cache.local.locks import LOCK_FILE, Lock, usual_timeout
from identity.cache.local.lru import MemoryCache
from identity.errors import InputError, StoreError, warn
from identity.files import FileHashes


class Store:
    def __init__(self, path: str | None) -> None:
        """With no path, or one that is refused (see `problem`), it keeps nothing on disk."""
        self.path = path
        self.memory = MemoryCache()
        self.hashes = FileHashes(self)
        # `counters.flush` writes these two to disk.
        self.counts: Counter[str] = Counter()
        self.used: set[tuple[EntryType, str]] = set()
        self.directory: PrivateDirectory | None = None
        self.problem: str | None = None
        self.reopen()

    def reopen(self) -> None:
        """Try again if the folder was refused, or has been removed since it was opened."""
        if self.path is None or (self.directory and not self.directory.was_removed()):
            return
        self.directory = self.problem = None
        try:
            # A path that cannot be resolved stays as it was given, since None means "turned off".
            self.path = os.path.abspath(settings.expand_home(self.path))
            self.directory = PrivateDirectory(self.path, marker=LOCK_FILE)
            self.path = self.directory.path  # On a volume, that is a folder inside it.
            if self.directory.was_remounted:
                _discard_shared(self.directory)
        except InputError as error:
            self.problem = f"{error}; set IDENTITY_CACHE_DIR to an absolute path"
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

    def get(self, entry_type: EntryType, key: str) -> Entry | None:
        """The entry, if it is there and whole."""
        try:
            if self.directory:
                return envelope.unseal(self.directory.read(f"{key}.{entry_type}"), key)
        except FileNotFoundError:
            pass
        except Damaged:
            self.counts["damaged"] += 1
        except OSError:
            self.counts["io-errors"] += 1
        return None

    def put(self, entry_type: EntryType, entry: Entry) -> bool:
        """Whether it was stored. Only the loss of an artifact is worth a warning."""
        problem = self.problem
        try:
            if self.directory:
                data = envelope.seal(entry)
                durable = entry_type in (EntryType.ARTIFACT, EntryType.INDEX)
                self.directory.publish(f"{entry.key}.{entry_type}", data, durable=durable)
                if entry_type is not EntryType.COUNTERS:
                    self.counts["bytes"] += len(data)
                return True
        except StoreError as error:
            problem = str(error)
        except FileNotFoundError:  # The store was cleared meanwhile.
            pass
        except OSError as error:
            if entry_type is EntryType.ARTIFACT:
                self.counts["io-errors"] += 1
            problem = self._explain(error)
        if problem and entry_type is EntryType.ARTIFACT:
            warn(f"compiled kernels are not being saved: {problem}", once=("store", self.path))
        return False

    def put_value(self, entry_type: EntryType, key: str, value: Any) -> bool:
        return self.put(entry_type, Entry(key, entry_type, value))

    def get_value(self, entry_type: EntryType, key: str) -> Any:
        if not (entry := self.get(entry_type, key)):
            return None
        self.used.add((entry_type, key))
        return entry.metadata

    def evict(self, key: str) -> None:
        self.memory.forget(key)
        try:
            if self.directory:
                self.directory.remove(f"{key}.{EntryType.ARTIFACT}")
        except OSError:
            self.counts["io-errors"] += 1

    def lock(self, key: str, timeout: float | None = None) -> Lock:
        return Lock(self.directory, key, usual_timeout() if timeout is None else timeout)

    def recall(self, subject: object) -> Any:
        return self.get_value(EntryType.HASH, slot(EntryType.HASH, subject))

    def remember(self, subject: object, value: object) -> None:
        self.put_value(EntryType.HASH, slot(EntryType.HASH, subject), value)

    def _explain(self, error: OSError) -> str:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some space" if full else "make it a writable folder"
        return f"{self.path}: {error.strerror}; {remedy}, or set IDENTITY_CACHE_DIR to another"


def _discard_shared(directory: PrivateDirectory) -> None:
    """Remove the entries that a group could write to, and the lock file, which it may hold."""
    shared = [file.name for file in files(directory) if file.status.st_mode & 0o077]
    for name in (*shared, LOCK_FILE):
        with contextlib.suppress(OSError):  # What stays is not served either.
            directory.remove(name)
    if shared:
        warn(
            f"the cache in {directory.path} was opened to a group, so its entries were dropped; "
            "in a pod, set fsGroupChangePolicy to OnRootMismatch"
        )


_stores: dict[str, Store] = {}


def current() -> Store:
    """The store that the environment names now. A relative path is resolved once."""
    if not (path := settings.text("IDENTITY_CACHE_DIR")):
        # The XDG specification says to ignore a relative path.
        xdg = settings.text("XDG_CACHE_HOME")
        path = f"{xdg}/identity" if xdg and xdg.startswith("/") else "~/.cache/identity"
    if path not in _stores:
        _stores.setdefault(path, Store(path))
    return _stores[path]


def for_compiling() -> Store:
    return Store(None) if settings.flag("IDENTITY_NO_CACHE") else current()


def opened() -> list[Store]:
    return list(_stores.values())


def _start_afresh_in_child() -> None:
    for store in _stores.values():
        store.counts.clear()  # The parent reports these counts.
        store.memory.after_fork()


os.register_at_fork(after_in_child=_start_afresh_in_child)
