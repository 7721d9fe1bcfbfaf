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

from identity import settings, signing
from identity.cache.artifact import Artifact
from identity.cache.envelope import Damaged
from identity.cache.local.lookup import MAX_VARIANTS
from identity.cache.local.store import Store
from identity.cache.shared import container, trust
from identity.cache.shared.container import Purpose
from identity.cache.shared.transport import Object, Transport, Unreachable
from identity.errors import InputError, StoreError, warn
from identity.records import digest

_BACKOFF = 60.0  # seconds without a request after a fault; doubled by each further one
_LONGEST_BACKOFF = 3600.0

# Since it was listed, the same entry may have been pushed again with longer paths in it.
_SLACK = 1 << 16

_SIGNER_DIGITS = 16
_NAME = re.compile(rf"([0-9a-f]{{64}})\.([0-9a-f]{{{_SIGNER_DIGITS}}})")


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
        self._timeout = settings.seconds("IDENTITY_REMOTE_TIMEOUT", 10)
        # Reading and writing back off separately, since a user who may not write can still read.
        self._reading, self._writing = _Backoff(), _Backoff()
        self._there: set[str] = set()  # the names of objects that were fetched or pushed

    @property
    def pushes(self) -> bool:
        return self._key is not None

    def fetch(
        self, store: Store, subject: str, adopt: Callable[[Artifact], Artifact | None]
    ) -> Artifact | None:
        """Offer each trusted entry to `adopt`, newest first, and return its first result."""
        if self._reading:
            return None
        deadline, artifact = time.monotonic() + self._timeout, None
        try:
            listed = self._transport.list(_folder(subject), deadline, may_be_new=self.pushes)
            ours, refusal = self._of_trusted_signers(listed)
            for key, found in ours[:MAX_VARIANTS]:
                try:
                    candidate = self._get(subject, key, found, deadline)
                except Damaged as error:
                    refusal = f"{_folder(subject)}/{found.name}: {error}"
                    continue
                if candidate and (artifact := adopt(candidate)):
                    self._there.add(found.name)
                    break
        except Unreachable as error:
            self._reading.begin()
            self._warn(store, "read", f"cannot be read ({error}); compiling here instead")
            return None
        self._reading.reset()
        if refusal and not artifact:
            self._warn(store, "trust", f"has an entry that is refused; compiling here. {refusal}")
        return artifact

    def offer(self, store: Store, artifact: Artifact) -> None:
        """Push, if this machine has a signing key and the remote has not failed lately."""
        if self.pushes and artifact.key and not (self._reading or self._writing):
            try:
                self._push(artifact)
            except StoreError as error:
                self._warn(store, "write", f"cannot be written ({error}); kernels are not shared")

    def require(self, artifact: Artifact) -> None:
        """Push, unless it is known to be there under this machine's key. Raises StoreError."""
        if self._name(artifact) not in self._there:
            try:
                if self._reading or self._writing:
                    raise Unreachable("it failed a moment ago")
                self._push(artifact)
            except StoreError as error:
                raise StoreError(f"it was not pushed to {self.url}: {error}") from None

    def _of_trusted_signers(
        self, listed: list[Object]
    ) -> tuple[list[tuple[str, Object]], str | None]:
        """The objects whose names claim a trusted signer, by key, and why others are refused."""
        signers = {signer[:_SIGNER_DIGITS] for signer in self._trusted}
        named = [(match, found) for found in listed if (match := _NAME.fullmatch(found.name))]
        ours = [(match[1], found) for match, found in named if match[2] in signers]
        if named and not ours:
            return [], f"{named[0][1].name}: {container.untrusted(named[0][0][2])}"
        return ours, None

    def _get(self, subject: str, key: str, found: Object, deadline: float) -> Artifact | None:
        if not 0 < found.size <= container.MAX_BYTES_OF_ONE:
            raise Damaged(f"no entry has {found.size} bytes")
        name = f"{_folder(subject)}/{found.name}"
        if (data := self._transport.get(name, found.size + _SLACK, deadline)) is None:
            return None
        file = io.BytesIO(data)
        table = container.read_table(file, Purpose.REMOTE, self._trusted)
        match list(container.read_artifacts(file, table)):
            case [artifact] if (artifact.key, _subject(artifact)) == (key, subject):
                return artifact
        raise Damaged("it was signed for another key")

    def _name(self, artifact: Artifact) -> str:
        assert self._key is not None
        return f"{artifact.key}.{signing.key_id(self._key.public_key())[:_SIGNER_DIGITS]}"

    def _push(self, artifact: Artifact) -> None:
        assert self._key is not None
        container.write(file := io.BytesIO(), Purpose.REMOTE, [artifact], self._key)
        path = f"{_folder(_subject(artifact))}/{self._name(artifact)}"
        try:
            self._transport.put(path, file.getvalue(), time.monotonic() + self._timeout)
        except Unreachable:
            self._writing.begin()
            raise
        self._writing.reset()
        self._there.add(self._name(artifact))

    def _warn(self, store: Store, topic: str, what: str) -> None:
        store.counts["remote-errors"] += 1
        warn(f"the remote cache {self.url} {what}", once=("remote", self.url, topic))


def _folder(subject: str) -> str:
    return f"v{container.VERSION}/{subject}"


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
