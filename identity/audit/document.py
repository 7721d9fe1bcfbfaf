"""Reports as JSON documents. docs/audit.md has the schema."""

import json
import os
from pathlib import Path
from typing import Any

from identity.audit.model import Report
from identity.errors import InputError
from identity.records import from_json, to_json

FORMAT = "identity-report"
VERSION = 1
PREDICATE_TYPE = "urn:kernel-identity:report:v1"  # of a signed statement about the report itself
MAX_BYTES = 128 << 20

PathLike = str | os.PathLike[str]


def to_document(report: Report) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "identity": report.digest, **to_json(report)}


def from_document(document: Any, name: PathLike) -> Report:
    """Raises InputError if it is foreign, newer or damaged."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{name} is not an identity report; make one with: identity audit -o FILE")
    fields = {key: value for key, value in document.items() if key != "format"}
    version, identity = fields.pop("version", None), fields.pop("identity", None)
    if type(version) is int and version > VERSION:
        raise InputError(
            f"{name} is a report of version {version}, but this release reads version {VERSION}; "
            "upgrade kernel-identity"
        )
    try:
        if version != VERSION:
            raise InputError(f"its version is {version!r:.40}")
        report = from_json(Report, fields)
        if report.digest != identity:
            raise InputError("its content does not have the identity digest that it states")
    except (InputError, RecursionError) as error:
        raise InputError(f"{name} is damaged: {error}") from None
    return report


def write(report: Report, path: PathLike) -> None:
    """Save a report, for `read`, `diff` and `audit --against`."""
    save(to_document(report), path)


def save(document: object, path: PathLike) -> None:
    try:
        Path(path).write_text(json.dumps(document, indent=2) + "\n")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error


def read(path: PathLike) -> Report:
    """Raises InputError if the file is missing, foreign, newer or damaged."""
    return from_bytes(contents(path), path)


def from_bytes(data: bytes, name: PathLike) -> Report:
    """A signed report is unwrapped, but its signature is not checked."""
    document = parse(data, name)
    if isinstance(document, dict) and "payloadType" in document:
        document = _signed_report(document, name)
    return from_document(document, name)


def contents(path: PathLike) -> bytes:
    try:
        with open(path, "rb") as file:
            too_big = os.fstat(file.fileno()).st_size > MAX_BYTES
            if too_big or len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    return data


def parse(data: bytes, name: PathLike) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is damaged, or is not a report: not JSON ({error})") from None


def _signed_report(envelope: Any, name: object) -> Any:
    """The report's document in a DSSE envelope. The signature is not checked."""
    from identity import signing  # Only a signed report pays for importing cryptography.

    payload = signing.Envelope.parse(envelope, name).payload
    try:
        said = json.loads(payload)
        if said["predicateType"] == PREDICATE_TYPE:
            return said["predicate"]
        content = said["predicate"]["runDetails"]["byproducts"][0]["content"]
        return json.loads(signing.unbase64(content))
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise InputError(f"{name} is a signed statement, but holds no identity report") from None
