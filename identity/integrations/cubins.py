"""The identities of the cubins that Triton and Inductor load."""

import hashlib
import io
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from identity.artifacts import ArtifactIdentity, Kind
from identity.records.framing import frame_value
from identity.runtime import registry

_ALLOCATED = 2  # SHF_ALLOC: the section is loaded onto the device


class Loaded:
    """Tells the recorder which cubin a function came from."""

    def __init__(self, undo: ExitStack) -> None:
        # Autotuning loads many that no graph will hold, so each is hashed only when asked for.
        self._known: dict[tuple[int, str], bytes | ArtifactIdentity] = {}
        registry.identifiers.insert(0, self._identify)
        undo.callback(registry.identifiers.remove, self._identify)

    def note(self, handle: int, symbol: str, path: str) -> None:
        self._known.pop((handle, symbol), None)  # the driver hands a handle out again
        with suppress(OSError):  # the kernel is then unknown
            self._known[handle, symbol] = Path(path).read_bytes()

    def _identify(
        self, functions: Sequence[registry.Function]
    ) -> dict[registry.Function, ArtifactIdentity | None]:
        return {function: self._of(function) for function in functions}

    def _of(self, function: registry.Function) -> ArtifactIdentity | None:
        known = self._known.get(key := (function.handle, function.symbol))
        if isinstance(known, bytes):
            known = self._known[key] = identity_of(known)
        return known


def identity_of(cubin: bytes) -> ArtifactIdentity:
    """By code and data alone: line tables hold the source's path, which varies by machine."""
    from elftools.elf.elffile import ELFFile

    sections = [
        (section.name, section["sh_size"], section.data())
        for section in ELFFile(io.BytesIO(cubin)).iter_sections()
        if section["sh_flags"] & _ALLOCATED
    ]
    return ArtifactIdentity(None, Kind.CUBIN, hashlib.sha256(frame_value(sections)).hexdigest())
