"""The bytes of an entry. No I/O: this decides whether bytes are the entry that was asked for.

    entry    = header metadata payload checksum
    header   = "IDENTITY" version:u32 key:32 kind:16 len(metadata):u64 len(payload):u64
    metadata = one msgpack value
    payload  = the bytes of the one output (version 1) | a msgpack map of name -> bytes (version 2)
    checksum = SHA-256 of everything before it

Numbers are little-endian, and the kind is ASCII padded with NULs. An entry without named outputs is
written as version 1, so releases that share a store or a remote can all read it.
"""

import hashlib
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgpack

from identity.errors import StoreError

MAGIC = b"IDENTITY"
SINGLE, NAMED = VERSIONS = 1, 2
MAX_BYTES = 256 << 20

_HEADER = struct.Struct("<8sI32s16sQQ")
_CHECKSUM_BYTES = 32


class Damaged(StoreError):
    """These bytes are not the entry that was asked for."""


class Entry(NamedTuple):
    key: str
    kind: str
    metadata: Any
    payload: bytes | Mapping[str, bytes] = b""


def seal(entry: Entry) -> bytes:
    """Raises StoreError if the entry is over the size limit."""
    metadata = _pack(entry.metadata)
    if isinstance(entry.payload, bytes):
        version, payload = SINGLE, entry.payload
    else:
        version, payload = NAMED, _pack(dict(entry.payload))
    if _HEADER.size + len(metadata) + len(payload) + _CHECKSUM_BYTES > MAX_BYTES:
        raise StoreError(f"an entry is larger than the limit of {MAX_BYTES >> 20} MiB")
    key, kind = bytes.fromhex(entry.key), entry.kind.encode()
    header = _HEADER.pack(MAGIC, version, key, kind, len(metadata), len(payload))
    body = b"".join((header, metadata, payload))
    return body + hashlib.sha256(body).digest()


def unseal(data: bytes, key: str) -> Entry:
    """Raises Damaged, with the reason, unless `data` is a whole entry that was sealed for `key`."""
    if len(data) < _HEADER.size + _CHECKSUM_BYTES or not data.startswith(MAGIC):
        raise Damaged("it is not an entry")
    _, version, sealed_for, kind, metadata_bytes, payload_bytes = _HEADER.unpack_from(data)
    if version not in VERSIONS:
        raise Damaged(f"it has format version {version}, not {SINGLE} or {NAMED}")
    middle = _HEADER.size + metadata_bytes
    end = middle + payload_bytes
    if len(data) != end + _CHECKSUM_BYTES:
        raise Damaged(f"it has {len(data)} bytes, not {end + _CHECKSUM_BYTES}")
    if hashlib.sha256(memoryview(data)[:end]).digest() != data[end:]:
        raise Damaged("its checksum does not match")
    if sealed_for.hex() != key:
        raise Damaged("it belongs to another key")
    try:
        payload = data[middle:end] if version == SINGLE else outputs_of(_unpack(data[middle:end]))
        metadata = _unpack(data[_HEADER.size : middle])
        return Entry(key, kind.rstrip(b"\0").decode("ascii"), metadata, payload)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise Damaged(f"its content cannot be read: {error}") from error


def outputs_of(given: object) -> dict[str, bytes]:
    """Raises ValueError unless `given` maps one or more names to bytes.

    Outputs may be written into a folder under their names, so no name can lead out of it.
    """
    if not isinstance(given, Mapping) or not given:
        raise ValueError("there is no output")
    for name, data in given.items():
        if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or "\0" in name:
            raise ValueError(f"the name {name!r:.60} is not a plain file name")
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ValueError(f"the output {name!r:.60} is a {type(data).__name__}, not bytes")
    return {name: bytes(data) for name, data in given.items()}


def _pack(value: object) -> bytes:
    data: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return data


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")
