"""The ledger's file: where it is, and how it is read and written."""

import atexit
import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from identity import settings
from identity.errors import InputError
from identity.policies.ledger import lock as locks
from identity.policies.ledger import text
from identity.policies.ledger.entries import Entry, Ledger
from identity.policies.ledger.lock import Lock
from identity.policies.ledger.text import END, HEAD, MAX_BYTES, PADDING, parse, render

NAME = "identity-ledger.json"

# Each check reads the ledger, and a policy does so for every kernel of a capture.
_last_read = b"", Ledger()
_unsorted: set[Path] = set()  # the files to which this process has appended


def find(start: Path | None = None) -> Path:
    """IDENTITY_LEDGER, else the nearest ledger at or above `start`, else a new one there.

    The search ends at the top of a git repository: a ledger above that is not this project's.
    """
    if chosen := settings.text("IDENTITY_LEDGER"):
        return Path(settings.expand_home(chosen))
    start = start or Path.cwd()
    for folder in (start, *start.parents):
        if os.path.exists(folder / NAME):
            return folder / NAME
        if os.path.exists(folder / ".git"):
            break
    return start / NAME


def read(path: str | os.PathLike[str]) -> Ledger:
    """A missing file is an empty ledger. Raises InputError if it is damaged or unreadable."""
    with _explaining("read", path):
        return _read(path)[1]


def add(path: str | os.PathLike[str], entry: Entry) -> None:
    """Append an entry, without reading the others. Raises InputError, and then loses nothing.

    A file that is new, or is not laid out as we write it, is written whole this once.
    """
    target = Path(os.path.realpath(path))

    def write(lock: Lock) -> None:
        if _append(target, lock, text.addition(entry)):
            _unsorted.add(target)
        else:
            _rewrite(target, lambda ledger: ledger.merged([entry]), lock)

    with _explaining("update", path):
        _in_turn(target, write)


def update(path: str | os.PathLike[str], change: Callable[[Ledger], Ledger]) -> None:
    """Apply `change` to what the file holds now. Raises InputError, and then changes nothing."""
    target = Path(os.path.realpath(path))
    with _explaining("update", path):
        _read(target)  # Other writers then need not wait while the entries are parsed.
        _in_turn(target, partial(_rewrite, target, change))


@atexit.register
def sort_appended() -> None:
    """Put what this process appended in its place, or any two branches would conflict in git."""
    while _unsorted:
        with contextlib.suppress(OSError, InputError):  # An unsorted ledger is as valid.
            _sort(_unsorted.pop())


def _sort(path: Path) -> None:
    data, ledger = _read(path)

    def write(lock: Lock) -> None:
        if _contents(path) == data:  # Otherwise a later writer sorts it.
            lock.replace(tidy)

    if data and (tidy := render(ledger)) != data:
        _in_turn(path, write)


def _in_turn(path: Path, write: Callable[[Lock], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    locks.hold(path, write, partial(_contents, path))


def _rewrite(path: Path, change: Callable[[Ledger], Ledger], lock: Lock) -> None:
    data = render(change(_read(path)[1]))
    _ledger(data)  # Parsing first makes sure that we never write what cannot be read back.
    lock.replace(data)


def _append(path: Path, lock: Lock, addition: bytes) -> bool:
    """Whether the file could take the addition in place."""
    if not path.exists():
        return False
    with _open(path, os.O_RDWR) as file:
        descriptor, status = file.fileno(), os.fstat(file.fileno())
        start = status.st_size - len(END)
        if (
            status.st_nlink > 1  # The other name is somebody's copy, which must not change.
            or start + len(addition) > MAX_BYTES
            or os.pread(descriptor, len(HEAD), 0) != HEAD
            or os.pread(descriptor, 1 + len(END), start - 1) != b"}" + END
        ):
            return False
        lock.confirm()
        try:
            _write(descriptor, PADDING * (len(addition) - len(END)), status.st_size)
        except OSError:
            os.ftruncate(descriptor, status.st_size)
            raise
        _write(descriptor, addition, start)
    return True


def _write(descriptor: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)
    os.fsync(descriptor)  # NFS reports a full disk only now.


def _read(path: str | os.PathLike[str]) -> tuple[bytes, Ledger]:
    data = _contents(path)
    while True:
        try:
            return data, _ledger(data)
        except InputError:
            # Readers take no lock, so this one may have seen half of an addition.
            if data == (again := _contents(path)):
                raise
            data = again


def _ledger(data: bytes) -> Ledger:
    """It is the same whether or not the file has been sorted. Only new entries are parsed."""
    global _last_read
    before, ledger = _last_read
    if data != before:
        added = text.additions(before, data)
        ledger = ledger.merged(added) if added else Ledger().merged(parse(data).entries)
        _last_read = data, ledger
    return ledger


def _contents(path: str | os.PathLike[str], retries: int = 3) -> bytes:
    try:
        with _open(path) as file:
            text.check_size(data := file.read(MAX_BYTES + 1))
    except FileNotFoundError:
        return b""
    except OSError as error:
        # On NFS, an open file can no longer be read once another machine has replaced it.
        if error.errno != errno.ESTALE or not retries:
            raise
        return _contents(path, retries - 1)
    return data


def _open(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> BinaryIO:
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise InputError("it is not a regular file")
    return open(descriptor, "rb")


@contextlib.contextmanager
def _explaining(verb: str, path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (OSError, InputError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"cannot {verb} the ledger {os.fspath(path)}: {cause}") from error
