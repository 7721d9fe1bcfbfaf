"""Reports as JSON documents. docs/audit.md has the schema."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from identity.audit import packing
from identity.audit.model import VERSION, Report
from identity.errors import InputError
from identity.records import from_json, to_json

FORMAT = "identity-report"
PREDICATE_TYPE = "urn:kernel-identity:report:v1"  # of a signed statement about the report itself
MAX_BYTES = 128 << 20

PathLike = str | os.PathLike[str]


def to_document(report: Report) -> dict[str, Any]:
    """A report that was read from version 1 stays in that version, and so keeps its digest."""
    head = {"format": FORMAT, "version": report.runtime.version, "identity": report.digest}
    if report.runtime.version == 1:
        return head | to_json(report)  # type: ignore[no-any-return]
    packer = packing.Packer()
    packed = report.with_launches(lambda graph: packer.pack(graph.parts))
    return {**head, **to_json(packed), "parts": packer.parts()}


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
        if type(version) is not int or version < 1:
            raise InputError(f"its version is {version!r:.40}")
        if version > 1:
            fields = _unpacked(fields, packing.Unpacker(fields.pop("parts", ())))
        report = from_json(Report, fields)
        if report.runtime.version != version:
            raise InputError(f"its content is not of version {version}")
        if report.digest != identity:
            raise InputError("its content does not have the identity digest that it states")
    except (InputError, RecursionError) as error:
        raise InputError(f"{name} is damaged: {error}") from None
    return report


def _unpacked(value: Any, unpacker: packing.Unpacker, way: tuple[str, ...] = ()) -> Any:
    """A copy of a document's fields, with a launch set in place of each packed one."""
    if way[-2:] == ("graphs", "launches"):
        return unpacker.unpack(value)
    if way and way[-1] not in ("workers", "runtime", "live", "graphs"):
        return value
    if isinstance(value, list):
        return [_unpacked(item, unpacker, way) for item in value]
    if isinstance(value, dict):
        return {name: _unpacked(item, unpacker, (*way, name)) for name, item in value.items()}
    return value


def write(report: Report, path: PathLike) -> None:
    """Save a report, for `read`, `diff` and `audit --against`."""
    save(to_document(report), path)


def save(document: Any, path: PathLike) -> None:
    try:
        _put(_text(document) + "\n", path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error


def _text(document: dict[str, Any]) -> str:
    if not (parts := document.get("parts")):
        return json.dumps(document, indent=2)
    # A part takes one line. Indented field by field, the parts would be most of the file.
    before, _, after = json.dumps({**document, "parts": []}, indent=2).rpartition("[]")
    return before + "[\n    " + ",\n    ".join(map(json.dumps, parts)) + "\n  ]" + after


def is_replaceable(path: PathLike) -> bool:
    """Whether a new file can take this one's place, as none can that of a pipe or /dev/stdout."""
    target = Path(os.path.realpath(path))
    if os.fspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return False
    return os.access(target.parent, os.W_OK) and (target.is_file() or not target.exists())


def _put(text: str, path: PathLike) -> None:
    """A reader sees the old report or the new one, whole, wherever a file can be replaced."""
    if not is_replaceable(path):
        Path(path).write_text(text)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".identity-{os.urandom(8).hex()}")
    try:
        draft.write_text(text)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        try:
            draft.replace(target)
        except OSError:  # The file is mounted into a container, or the folder is sticky.
            target.write_text(text)
    finally:
        draft.unlink(missing_ok=True)


def read(path: PathLike) -> Report:
    """Raises InputError if the file is missing, foreign, newer or damaged."""
    return from_bytes(contents(path), path)


def from_bytes(data: bytes, name: PathLike) -> Report:
    """A signed report is unwrapped, but its signature is not checked."""
    document = parse(data, name)
    if isinstance(document, dict) and "payloadType" in document:
        document = _signed_report(document, name)
    return from_document(document, name)


def is_report(path: PathLike) -> bool:
    """Whether it says that it is one, signed or not."""
    try:
        document = parse(contents(path), path)
    except InputError:
        return False
    return isinstance(document, dict) and (
        document.get("format") == FORMAT or "payloadType" in document
    )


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
