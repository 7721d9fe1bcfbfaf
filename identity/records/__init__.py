"""Identities: immutable records whose digest, JSON form and difference follow from their fields.

    @record("example.library")
    class Library:
        name: str = label()
        sha256: str | None = or_unknown()
        path: str = incidental(default="")
        flavour: str = added(default="")

A field holds None, a bool, int, float, str, bytes or enum, another record, or a sequence or a
str-keyed mapping of those.
"""

from identity.records.declaration import (
    added,
    incidental,
    is_record,
    label,
    or_unknown,
    record,
    replace,
)
from identity.records.difference import Difference, diff
from identity.records.framing import digest
from identity.records.plain import from_json, to_json

__all__ = [
    "Difference",
    "added",
    "diff",
    "digest",
    "from_json",
    "incidental",
    "is_record",
    "label",
    "or_unknown",
    "record",
    "replace",
    "to_json",
]
