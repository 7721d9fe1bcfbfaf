"""The digest of a record: SHA-256 over a framing that no two different records share.

    record   = frame(domain) field*                  in the order of declaration
    field    = frame(name) optional
    optional = 0x00 | 0x01 type frame(payload)
    frame(x) = u64le(len(x)) x

    type  value     payload
    b     bool      one byte, 0 or 1
    i     int       decimal digits
    f     float     IEEE 754 binary64, little-endian
    s     str       UTF-8 (lone surrogates, as in undecodable file names, pass through)
    y     bytes     the bytes
    l     sequence  optional*
    m     mapping   field*, sorted by name
    r     record    record

An enum stands for its value. Incidental fields are left out, and so is an added field while it has
its default.
"""

import enum
import hashlib
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from identity.errors import InputError
from identity.records.declaration import Role, added_defaults, is_record, roles


def digest(value: object) -> str:
    """The hex digest of a record. Raises InputError if it holds something that has no framing."""
    if not is_record(value):
        raise InputError(f"{type(value).__name__} is not a record; declare it with @record(domain)")
    return hashlib.sha256(_record(value)).hexdigest()


def _frame(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data


def _text(text: str) -> bytes:
    return _frame(text.encode("utf-8", "surrogatepass"))


def digested_fields(value: object) -> list[str]:
    """The names of the fields that this record's digest covers."""
    names = [name for name, role in roles(type(value)).items() if role is not Role.INCIDENTAL]
    for name, default in added_defaults(type(value)).items():
        # The frames are compared because == would take False or 0.0 for a default of 0.
        if name in names and frame_value(getattr(value, name)) == frame_value(default):
            names.remove(name)
    return names


def _record(value: Any) -> bytes:
    fields = [(name, getattr(value, name)) for name in digested_fields(value)]
    return _text(value.__domain__) + _fields(fields)


def _fields(fields: Iterable[tuple[str, object]]) -> bytes:
    return b"".join([_text(name) + frame_value(value) for name, value in fields])


def frame_value(value: object) -> bytes:
    match value:
        case None:
            return b"\x00"
        case str():
            return b"\x01s" + _text(value)
        case enum.Enum():
            return frame_value(value.value)
        case bool():
            return b"\x01b" + _frame(bytes([value]))
        case int():
            return b"\x01i" + _frame(b"%d" % value)
        case float():
            return b"\x01f" + _frame(struct.pack("<d", value))
        case bytes():
            return b"\x01y" + _frame(value)
        case tuple() | list():
            return b"\x01l" + _frame(b"".join(map(frame_value, value)))
        case _ if is_record(value):
            return b"\x01r" + _frame(_record(value))
        case Mapping() if all(isinstance(name, str) for name in value):
            return b"\x01m" + _frame(_fields(sorted(value.items())))
    raise InputError(
        f"a {type(value).__name__} cannot be part of an identity; use None, bool, int, float, "
        "str, bytes, an enum, a record, or a tuple, list or str-keyed dict of those"
    )
