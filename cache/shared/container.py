"""Entries under a signature: an object of the remote tier, or a bundle.

    signed    = header row* signature entry*
    header    = purpose:16 version:u32 signer:32 count:u32
    row       = key:32 len(entry):u64 sha256(entry):32
    signature = Ed25519 over the header and the rows

Numbers are little-endian, `signer` is the SHA-256 of the raw public key, and an entry is an
envelope. The purpose is signed too, so a signature made for one use is worth nothing in another.
No byte of an entry is parsed before a trusted signature has vouched for it.
"""

import enum
import hashlib
import os
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from identity import signing
from identity.artifacts import Origin
from identity.cache import envelope
from identity.cache.artifact import Artifact, from_entry, to_entry
from identity.cache.envelope import Damaged
from identity.errors import InputError
from identity.headers.manifest import locate
from identity.records import digest

VERSION = 1
MAX_ENTRIES = 100_000

_HEADER = struct.Struct("<16sI32sI")
_ROW = struct.Struct("<32sQ32s")
_SIGNATURE_BYTES = 64

MAX_BYTES_OF_ONE = _HEADER.size + _ROW.size + _SIGNATURE_BYTES + envelope.MAX_BYTES

Trusted = Mapping[str, Ed25519PublicKey]  # by key id


class Purpose(enum.Enum):
    REMOTE = b"IDENTITY-REMOTE\n"
    BUNDLE = b"IDENTITY-BUNDLE\n"


class Row(NamedTuple):
    key: bytes
    size: int
    sha256: bytes


class Table(NamedTuple):
    signer: str
    rows: list[Row]


def write(
    file: IO[bytes], purpose: Purpose, artifacts: Iterable[Artifact], key: Ed25519PrivateKey
) -> Table:
    table = Table(signing.key_id(key.public_key()), [])
    with tempfile.SpooledTemporaryFile(envelope.MAX_BYTES) as entries:
        for entry in map(to_entry, artifacts):
            if len(table.rows) == MAX_ENTRIES:
                raise InputError(f"a bundle holds {MAX_ENTRIES} entries at most; choose some")
            data = envelope.seal(entry)
            table.rows.append(Row(bytes.fromhex(entry.key), len(data), _sha256(data)))
            entries.write(data)
        head = _HEADER.pack(purpose.value, VERSION, bytes.fromhex(table.signer), len(table.rows))
        head += b"".join(_ROW.pack(*row) for row in table.rows)
        file.write(head + key.sign(head))
        entries.seek(0)
        shutil.copyfileobj(entries, file)
    return table


def read_table(file: IO[bytes], purpose: Purpose, trusted: Trusted) -> Table:
    """What a trusted key says that the file holds. Raises Damaged, with the reason."""
    head = file.read(_HEADER.size)
    if len(head) < _HEADER.size or not head.startswith(purpose.value):
        raise Damaged(f"it is not a {'bundle' if purpose is Purpose.BUNDLE else 'remote entry'}")
    _, version, signer, count = _HEADER.unpack(head)
    if version != VERSION:
        raise Damaged(f"it has format version {version}, not {VERSION}")
    if signer.hex() not in trusted:
        raise untrusted(signer.hex())
    if count > (limit := MAX_ENTRIES if purpose is Purpose.BUNDLE else 1):
        raise Damaged(f"it claims {count} entries, and the limit is {limit}")
    listed = _exactly(file, count * _ROW.size)
    if not signing.is_signed(
        trusted[signer.hex()], _exactly(file, _SIGNATURE_BYTES), head + listed
    ):
        raise Damaged("its signature does not match")
    rows = list(map(Row._make, _ROW.iter_unpack(listed)))
    if any(row.size > envelope.MAX_BYTES for row in rows):
        raise Damaged(f"an entry is larger than the limit of {envelope.MAX_BYTES >> 20} MiB")
    return Table(signer.hex(), rows)


def read_artifacts(file: IO[bytes], table: Table) -> Iterator[Artifact]:
    """The rest of the file, an entry at a time. Raises Damaged at the first that is not right."""
    for key, size, sha256 in table.rows:
        if _sha256(data := _exactly(file, size)) != sha256:
            raise Damaged(f"the entry {key.hex():.12} is not the one that was signed")
        artifact = from_entry(envelope.unseal(data, key.hex()), Origin.REMOTE)
        if not _is_coherent(artifact):
            raise Damaged(f"the entry {key.hex():.12} does not hold the inputs of its key")
        yield artifact
    if file.read(1):
        raise Damaged("it goes on after its last entry")


def untrusted(signer: str) -> Damaged:
    return Damaged(f"it is signed by the key {signer:.16}, which is not trusted")


def _is_coherent(artifact: Artifact) -> bool:
    """Whether an entry's inputs fit its key and its roots. A signature does not show that."""
    if (inputs := artifact.inputs) is None:
        return True
    try:
        names = (*inputs.manifest.files, *inputs.manifest.absent)
        paths = (*artifact.roots, *(locate(name, artifact.roots) for name in names))
        return (
            digest(inputs) == artifact.key
            and inputs.request.folders == len(artifact.roots)
            and (artifact.toolkit_roots or 0) in range(len(artifact.roots))
            and b"\0" not in os.fsencode("".join(paths))
        )
    except (ValueError, TypeError, IndexError):  # A name is not text, or refers to no root.
        return False


def _exactly(file: IO[bytes], size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise Damaged("it is cut short")
    return data


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
