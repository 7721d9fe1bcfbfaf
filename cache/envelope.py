"""The bytes of an entry. No I/O: this decides whether bytes are the entry that was asked for.

    entry    = header metadata payload checksum
    header   = "IDENTITY" version:u32 key:32 kind:16 len(metadata):u64 len(payload):u64
    metadata = one msgpack value
    checksum = SHA-256 of everything before it

Numbers are little-endian, and the kind is ASCII padded with NULs.
"""

import hashlib
import struct
from typing import Any, NamedTuple

import msgpack

from identity.errors import StoreError

MAGIC = b"IDENTITY"
VERSION = 1
MAX_BYTES = 256 << 20

_HEADER = struct.Struct("<8sI32s16sQQ")
_CHECKSUM_BYTES = 32


class Damaged(StoreError):
    """These bytes are not the entry that was asked for."""


class Entry(NamedTuple):
    key: str
    kind: str
    metadata: Any
    payload: bytes = b""


def seal(entry: Entry) -> bytes:
    """Raises StoreError if the entry is over the size limit."""
    metadata = msgpack.packb(entry.metadata, unicode_errors="surrogatepass")
    if _HEADER.size + len(metadata) + len(entry.payload) + _CHECKSUM_BYTES > MAX_BYTES:
        raise StoreError(f"an entry is larger than the limit of {MAX_BYTES >> 20} MiB")
    key, kind = bytes.fromhex(entry.key), entry.kind.encode()
    header = _HEADER.pack(MAGIC, VERSION, key, kind, len(metadata), len(entry.payload))
    body = b"".join((header, metadata, entry.payload))
    return body + hashlib.sha256(body).digest()


def unseal(data: bytes, key: str) -> Entry:
    """Raises Damaged, with the reason, unless `data` is a whole entry that was sealed for `key`."""
    if len(data) < _HEADER.size + _CHECKSUM_BYTES or not data.startswith(MAGIC):
        raise Damaged("it is not an entry")
    _, version, sealed_for, kind, metadata_bytes, payload_bytes = _HEADER.unpack_from(data)
    if version != VERSION:
        raise Damaged(f"it has format version {version}, not {VERSION}")
    middle = _HEADER.size + metadata_bytes
    end = middle + payload_bytes
    if len(data) != end + _CHECKSUM_BYTES:
        raise Damaged(f"it has {len(data)} bytes, not {end + _CHECKSUM_BYTES}")
    if hashlib.sha256(memoryview(data)[:end]).digest() != data[end:]:
        raise Damaged("its checksum does not match")
    if sealed_for.hex() != key:
        raise Damaged("it belongs to another key")
    try:
        metadata = msgpack.unpackb(
            data[_HEADER.size : middle], use_list=False, unicode_errors="surrogatepass"
        )
        return Entry(key, kind.rstrip(b"\0").decode("ascii"), metadata, data[middle:end])
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise Damaged(f"its metadata cannot be read: {error}") from error
