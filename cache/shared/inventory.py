"""What the remote holds, and whether this machine can use it. A fault is an answer, not an error.

A remote may hold a million entries, so only some are listed, and only some of those are read.
"""

import contextlib
import enum
import errno
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import accumulate
from typing import NamedTuple

from identity import settings, signing
from identity.artifacts import Kind
from identity.cache.envelope import MAX_BYTES, Damaged
from identity.cache.keys import CompileKey
from identity.cache.shared import remote, trust
from identity.cache.shared.container import Trusted
from identity.cache.shared.remote import Name
from identity.cache.shared.transport import Object, Transport, Unreachable
from identity.errors import InputError
from identity.records import record, replace

MOST_LISTED = 1000  # This is one request to S3.
MOST_READ = 200
_READERS = 8


class State(enum.StrEnum):
    TRUSTED = "trusted"
    UNTRUSTED = "untrusted"
    DAMAGED = "damaged"
    UNREAD = "unread"


@record("identity.remote-entry")
class Entry:
    path: str
    key: str
    signer: str  # the first digits of the key's id
    bytes: int
    pushed: str
    state: State
    problem: str | None = None  # why it is damaged
    # Nothing of an entry is parsed until a trusted signature holds, so the others lack these.
    name: str | None = None
    kind: Kind | None = None
    arch: str | None = None


class Inventory(NamedTuple):
    url: str | None = None  # None if it was refused, since it may then hold a secret
    setting_problem: str | None = None
    key_problem: str | None = None
    read_problem: str | None = None
    entries: Sequence[Entry] = ()  # newest first
    more: bool = False  # whether the remote holds objects that were not listed
    builds: Sequence[CompileKey] = ()  # the inputs of the trusted entries
    signer: str | None = None  # this machine's key, if it has one
    is_new: bool = False  # It is a folder that this signer's first push would create.


def take(most_listed: int = MOST_LISTED, most_read: int = MOST_READ) -> Inventory:
    """Of the remote that the environment names. Changes nothing."""
    trusted: Trusted = {}
    try:
        trusted, key = trust.trusted_keys(), trust.signing_key()
        found = Inventory(signer=remote.short(signing.key_id(key.public_key())) if key else None)
    except InputError as error:
        found = Inventory(key_problem=str(error))
    try:
        url = settings.text("IDENTITY_REMOTE") or ""
        transport, deadline = Transport(url), _deadline()
    except InputError as error:
        return found._replace(setting_problem=str(error))
    found = found._replace(url=url)
    try:
        # The bucket or folder may hold other things too, which would fill the listing.
        listing = transport.list_all(remote.FOLDER, most_listed, deadline)
    except Unreachable as error:
        if found.signer and transport.folder and str(error) == os.strerror(errno.ENOENT):
            return found._replace(is_new=True)
        return found._replace(read_problem=str(error))
    entries = [entry for each in listing.objects if (entry := _as_listed(each, trusted))]
    found = found._replace(entries=entries, more=listing.more)
    return _with_contents(found, transport, trusted, most_read) if trusted else found


def write_problem(found: Inventory) -> str | None:
    """Why a signer could not push to a remote that it can read; None if it could."""
    assert found.url is not None
    transport = Transport(found.url)
    if found.is_new and (folder := transport.folder):
        # A trial would create the folder, and so hide from readers that it is not mounted.
        parent = next(filter(os.path.exists, folder.parents))
        return None if os.access(parent, os.W_OK | os.X_OK) else f"{parent} is not writable"
    # Clients list only the subjects' folders, so none sees this object. Its name is always the
    # same, so a signer who may not delete leaves one behind, and not one for each audit.
    path = f"{remote.FOLDER}/write-test.{found.signer}"
    try:
        transport.put(path, b"`identity audit` wrote this. It may be deleted.\n", _deadline())
    except Unreachable as error:
        return str(error)
    with contextlib.suppress(Unreachable):
        transport.remove(path, _deadline())
    return None


def _deadline() -> float:
    return time.monotonic() + remote.timeout()


def _as_listed(found: Object, trusted: Trusted) -> Entry | None:
    if not (name := Name.parse(found.name)):
        return None
    pushed = datetime.fromtimestamp(int(found.modified), UTC).isoformat()
    # If the keys could not be read, nothing is known of who is trusted.
    state = State.UNTRUSTED if trusted and not name.claims(trusted) else State.UNREAD
    return Entry(name.path, name.key, name.signer, found.size, pushed, state)


def _with_contents(
    found: Inventory, transport: Transport, trusted: Trusted, most: int
) -> Inventory:
    """Reads the newest entries, up to a count, a size and one timeout, or until a read fails."""
    last_start, faults, builds = _deadline(), list[str](), dict[str, CompileKey]()

    def examined(entry: Entry) -> Entry:
        if faults or time.monotonic() > last_start or not (name := Name.parse(entry.path)):
            return entry
        try:
            artifact = remote.read(transport, name, entry.bytes, trusted, _deadline())
        except Damaged as error:
            return replace(entry, state=State.DAMAGED, problem=str(error))
        except Unreachable as error:
            faults.append(f"{error}, for {entry.path}")
            return entry
        if artifact is None:  # It has expired since it was listed.
            return entry
        if artifact.inputs:
            builds[entry.path] = artifact.inputs
        known = {"name": artifact.name, "kind": artifact.kind, "arch": artifact.arch}
        return replace(entry, state=State.TRUSTED, **known)

    wanted = [entry for entry in found.entries if entry.state is State.UNREAD][:most]
    # An object that is too large for an entry is refused without being read.
    before = accumulate((e.bytes if e.bytes <= MAX_BYTES else 0 for e in wanted), initial=0)
    wanted = [entry for entry, total in zip(wanted, before, strict=False) if total < MAX_BYTES]
    pool = ThreadPoolExecutor(_READERS)
    try:
        done = dict(zip(wanted, pool.map(examined, wanted), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return found._replace(
        entries=[done.get(entry, entry) for entry in found.entries],
        builds=[builds[entry.path] for entry in wanted if entry.path in builds],
        read_problem=min(faults, default=None),
    )
