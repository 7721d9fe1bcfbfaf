"""The remote tier: signed entries that machines share. A fault here never fails a compile.

An entry lies at <remote>/v1/<subject>/<key>.<signer>, where the subject is the digest of its
request. Each build and each signer has an object of its own, so pushers never have to agree on an
index. A name only says where to look. An entry is trusted for its signature and its manifest.
"""

import io
import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from identity import settings, signing
from identity.cache.artifact import Artifact
from identity.cache.envelope import Damaged
from identity.cache.local.lookup import MAX_VARIANTS
from identity.cache.local.store import Store
from identity.cache.shared import container, problems, trust
from identity.cache.shared.container import Purpose, Trusted
from identity.cache.shared.search import Search
from identity.cache.shared.transport import Transport, Unreachable
from identity.errors import InputError, StoreError, warn
from identity.records import digest
from identity.runtime import registry

_BACKOFF = 60.0  # seconds without a request after a fault; doubled by each further one
_LONGEST_BACKOFF = 3600.0

# Since it was listed, the same entry may have been pushed again with longer paths in it.
_SLACK = 1 << 16

_SIGNER_DIGITS = 16
FOLDER = f"v{container.VERSION}"
_PATH = re.compile(rf"{FOLDER}/([0-9a-f]{{64}})/([0-9a-f]{{64}})\.([0-9a-f]{{{_SIGNER_DIGITS}}})")


class Name(NamedTuple):
    """What an object's path claims about it."""

    subject: str
    key: str
    signer: str

    @classmethod
    def parse(cls, path: str) -> "Name | None":
        return cls(*match.groups()) if (match := _PATH.fullmatch(path)) else None

    @property
    def path(self) -> str:
        return f"{FOLDER}/{self.subject}/{self.key}.{self.signer}"

    def claims(self, trusted: Trusted) -> bool:
        return self.signer in map(short, trusted)


def short(key_id: str) -> str:
    return key_id[:_SIGNER_DIGITS]


def timeout() -> float:
    return settings.seconds("IDENTITY_REMOTE_TIMEOUT", 10)


def read(
    transport: Transport, name: Name, size: int, trusted: Trusted, deadline: float
) -> Artifact | None:
    """The entry that was listed with this size; None if it is gone. Raises Damaged, Unreachable."""
    if not 0 < size <= container.MAX_BYTES_OF_ONE:
        raise Damaged(f"no entry has {size} bytes")
    if (data := transport.get(name.path, size + _SLACK, deadline)) is None:
        return None
    file = io.BytesIO(data)
    table = container.read_table(file, Purpose.REMOTE, trusted)
    match list(container.read_artifacts(file, table)):
        case [artifact] if (artifact.key, _subject(artifact)) == (name.key, name.subject):
            return artifact
    raise Damaged("it was signed for another key")


class _Backoff:
    """Keeps requests away from a remote that has failed."""

    def __init__(self) -> None:
        self._length = self._until = 0.0

    def __bool__(self) -> bool:
        return time.monotonic() < self._until

    def begin(self) -> None:
        if not self:  # Threads that fail together count as one fault.
            self._length = min(2 * self._length or _BACKOFF, _LONGEST_BACKOFF)
            self._until = time.monotonic() + self._length

    def reset(self) -> None:
        self._length = self._until = 0.0


class Remote:
    def __init__(self, url: str) -> None:
        """Raises InputError if the URL, a key or the installation will not do."""
        self._transport = Transport(url)
        self.url = url  # Transport has refused any URL that could hold a secret.
        self._key, self._trusted = trust.signing_key(), trust.trusted_keys()
        self._timeout = timeout()
        # Reading and writing back off separately, since a user who may not write can still read.
        self._reading, self._writing = _Backoff(), _Backoff()
        self._last_fault = Search()
        self._reported: set[str] = set()  # the codes of findings
        self._there: set[Name] = set()  # the objects that were fetched or pushed

    @property
    def pushes(self) -> bool:
        return self._key is not None

    def search(self, subject: str, adopt: Callable[[Artifact], Artifact | None]) -> Search:
        """Offer each trusted entry to `adopt`, newest first, until it gives a result."""
        deadline, folder = time.monotonic() + self._timeout, f"{FOLDER}/{subject}"
        search = Search()
        try:
            listed = self._transport.list(folder, deadline, may_be_new=self.pushes)
            sizes = {name: o.size for o in listed if (name := Name.parse(f"{folder}/{o.name}"))}
            if other := next((name for name in sizes if not name.claims(self._trusted)), None):
                search = Search(untrusted=str(container.untrusted(other.signer)))
            for name in [name for name in sizes if name.claims(self._trusted)][:MAX_VARIANTS]:
                try:
                    entry = read(self._transport, name, sizes[name], self._trusted, deadline)
                except Damaged as error:
                    search = search._replace(damaged=f"{name.path}: {error}")
                    continue
                if entry and (artifact := adopt(entry)):
                    self._there.add(name)
                    return Search(artifact)
                if entry and entry.inputs:
                    search = search._replace(unfit=(*search.unfit, entry.inputs))
        except Unreachable as error:
            return search._replace(problem=f"the remote cache {self.url} cannot be read ({error})")
        return search

    def fetch(
        self, store: Store, subject: str, adopt: Callable[[Artifact], Artifact | None]
    ) -> Search:
        """A compile's search. It counts and reports a fault, and then lets the remote rest."""
        if self._reading:
            return self._last_fault
        search = self.search(subject, adopt)
        if search.problem:
            self._last_fault = Search(problem=search.problem)
            self._reading.begin()
            self._warn(store, "remote-unreadable", search.problem)
            return search
        self._reading.reset()
        refused = f"the remote cache {self.url} has an entry that is refused"
        if search.damaged:
            self._warn(store, "remote-damaged", f"{refused}: {search.damaged}")
        elif search.untrusted and not search.unfit:
            self._warn(store, "remote-untrusted", f"{refused}: {search.untrusted}")
        return search

    def offer(self, store: Store, artifact: Artifact) -> None:
        """Push, if this machine has a signing key and the remote has not failed lately."""
        if self.pushes and artifact.key and not (self._reading or self._writing):
            try:
                self._push(artifact)
            except StoreError as error:
                message = f"the remote cache {self.url} cannot be written ({error})"
                self._warn(store, "remote-unwritable", message, "kernels are not shared")

    def require(self, artifact: Artifact) -> None:
        """Push, unless it is known to be there under this machine's key. Raises StoreError."""
        if self._name(artifact) not in self._there:
            try:
                if self._reading or self._writing:
                    raise Unreachable("it failed a moment ago")
                self._push(artifact)
            except StoreError as error:
                raise StoreError(f"it was not pushed to {self.url}: {error}") from None

    def _name(self, artifact: Artifact) -> Name:
        assert self._key is not None
        signer = short(signing.key_id(self._key.public_key()))
        return Name(_subject(artifact), str(artifact.key), signer)

    def _push(self, artifact: Artifact) -> None:
        assert self._key is not None
        container.write(file := io.BytesIO(), Purpose.REMOTE, [artifact], self._key)
        name = self._name(artifact)
        try:
            self._transport.put(name.path, file.getvalue(), time.monotonic() + self._timeout)
        except Unreachable:
            self._writing.begin()
            raise
        self._writing.reset()
        self._there.add(name)

    def _warn(
        self, store: Store, code: str, message: str, effect: str = "that counts as a miss"
    ) -> None:
        store.counts["remote-errors"] += 1
        # A job's report gets the first fault of each kind, and so never has to ask the remote.
        if code not in self._reported:
            self._reported.add(code)
            registry.add_finding(problems.finding(code, message))
        warn(f"{message}; {effect}", once=(code, self.url))


def _subject(artifact: Artifact) -> str:
    return digest(artifact.inputs.request) if artifact.inputs else str(artifact.key)


_SETTINGS = ("IDENTITY_REMOTE", "IDENTITY_REMOTE_TIMEOUT", trust.SIGNING_KEY, trust.TRUSTED_KEYS)
_opened: dict[tuple[object, ...], Remote] = {}


def current() -> Remote:
    """The remote that the environment names. Raises InputError."""
    # A forked child opens its own, and keeps its parent's alive: closing it would end the
    # parent's connections.
    choice = (os.getpid(), *map(settings.text, _SETTINGS))
    if choice not in _opened:
        try:
            _opened.setdefault(choice, Remote(settings.text("IDENTITY_REMOTE") or ""))
        except InputError as error:
            raise InputError(f"the remote cache cannot be used: {error}") from None
    return _opened[choice]
