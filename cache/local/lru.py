"""The artifacts that this process has used lately."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from identity import settings
from identity.cache.artifact import Artifact
from identity.cache.local.entries import Files
from identity.cache.local.witness import Witness

# These are rough measurements: of a header's name, hash and stamp, and of an entry without headers.
_BYTES_PER_PATH = 500
_BYTES_PER_ENTRY = 4000


class Cached(NamedTuple):
    artifact: Artifact
    witness: Witness | None  # None while a header is too fresh for its stamp to be trusted
    files: Files  # to be marked as used, so that the store keeps what this process lives on
    size: int


class MemoryCache:
    """Least recently used first, within IDENTITY_MEMORY_SIZE."""

    def __init__(self) -> None:
        self._held: OrderedDict[Hashable, Cached] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, call: Hashable) -> Cached | None:
        with self._lock:
            if held := self._held.get(call):
                self._held.move_to_end(call)
            return held

    def put(
        self,
        call: Hashable,
        artifact: Artifact,
        witness: Witness | None,
        files: Files,
        extra: int = 0,
    ) -> None:
        """`extra` is what `call` itself takes, in bytes."""
        limit = settings.size("IDENTITY_MEMORY_SIZE", 256 << 20)
        manifest = artifact.inputs.manifest if artifact.inputs else None
        paths = len(manifest.files) + len(manifest.absent) if manifest else 0
        size = artifact.size + extra + _BYTES_PER_ENTRY + paths * _BYTES_PER_PATH
        with self._lock:
            self._drop(call)
            self._held[call] = Cached(artifact, witness, files, size)
            self._size += size
            while self._size > limit and self._held:
                self._drop(next(iter(self._held)))

    def forget(self, key: str | None = None) -> None:
        """Drop the artifact with this key, or all of them."""
        with self._lock:
            for call, held in list(self._held.items()):
                if key in (None, held.artifact.key):
                    self._drop(call)

    def after_fork(self) -> None:
        # The old lock may be held by a thread that does not exist in the child.
        self._lock = threading.Lock()

    def _drop(self, call: Hashable) -> None:
        if held := self._held.pop(call, None):
            self._size -= held.size
