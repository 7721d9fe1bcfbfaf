"""The ledger as a JSON file that is fit for git, and the one way in which it is written."""

import contextlib
import fcntl
import json
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from identity import settings
from identity.errors import InputError
from identity.policies.ledger.entries import Ledger
from identity.records import from_json, to_json

FORMAT, VERSION = "identity.ledger", 1
NAME = "identity-ledger.json"
MAX_BYTES = 32 << 20

_CONFLICT = re.compile(rb"^([<=>|])\1{6}", re.MULTILINE)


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
    with _explaining("read", path), contextlib.suppress(FileNotFoundError), _open(path) as file:
        return parse(file.read(MAX_BYTES + 1))
    return Ledger()


def update(path: str | os.PathLike[str], change: Callable[[Ledger], Ledger]) -> None:
    """Apply `change` to what the file holds now. Raises InputError, and then changes nothing.

    Writers take turns, and a reader or a crash sees the old file or the new one, whole.
    """
    target = Path(os.path.realpath(path))
    with _explaining("update", path), _locked(target) as file:
        data = render(change(parse(file.read(MAX_BYTES + 1))))
        parse(data)  # Parsing first makes sure that we never write what cannot be read back.
        # The lock makes one draft name enough, and the next writer removes what a killed one left.
        draft = target.with_name(f".{target.name}.new")
        draft.unlink(missing_ok=True)
        with open(draft, "xb") as new:
            os.fchmod(new.fileno(), stat.S_IMODE(os.fstat(file.fileno()).st_mode))
            new.write(data)
            new.flush()
            os.fsync(new.fileno())
        draft.replace(target)


@lru_cache(maxsize=1)  # A policy reads the ledger for every kernel of a capture.
def parse(data: bytes) -> Ledger:
    """Raises InputError. No bytes at all are a ledger whose first writer has only just begun."""
    if len(data) > MAX_BYTES:
        raise InputError(f"it is past the limit of {MAX_BYTES >> 20} MiB")
    if not data:
        return Ledger()
    if marker := _CONFLICT.search(data):
        line = data.count(b"\n", 0, marker.start()) + 1
        raise InputError(
            f"it has a merge conflict at line {line}; "
            "keep the entries of both sides, with a comma between any two"
        )
    try:
        document = json.loads(data, object_pairs_hook=_once_each)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not JSON ({error}); mend it, or restore it from git") from error
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise InputError("it is some other JSON file")
    if (version := document.pop("version", None)) != VERSION:
        raise InputError(f"it has version {version!r:.20}, and this release reads {VERSION}")
    return from_json(Ledger, document)


def render(ledger: Ledger) -> bytes:
    """One entry a line, so that no merge can pair one entry's key with another's outcome."""
    lines = ",".join(f"\n{json.dumps(to_json(entry))}" for entry in ledger.entries)
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [{lines}\n]}}\n'.encode()


def _once_each(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuses a repeated name. json would keep the last, and the next write would lose data."""
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise InputError(f"it has {Counter(names).most_common(1)[0][0]!r:.60} twice")
    return dict(pairs)


def _open(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> BinaryIO:
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise InputError("it is not a regular file")
    return open(descriptor, "rb")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """The ledger is its own lock, so that no lock file turns up in the repository."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        # NFS locks only a file that is open for writing.
        with _open(path, os.O_RDWR | os.O_CREAT) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # If the writer that we waited for has replaced the file, we must lock the new one.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield file
                return


@contextlib.contextmanager
def _explaining(verb: str, path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (OSError, InputError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"cannot {verb} the ledger {os.fspath(path)}: {cause}") from error
