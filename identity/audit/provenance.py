"""Signed reports: an in-toto statement in a DSSE envelope, with SLSA provenance for artifacts."""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from identity import signing
from identity.audit import document
from identity.audit.model import Report, Source
from identity.errors import InputError
from identity.headers.manifest import locate
from identity.records import record
from identity.version import __version__

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT = "https://in-toto.io/Statement/v1"
SLSA = "https://slsa.dev/provenance/v1"


@record("identity.signature-check")
class SignatureCheck:
    verified: bool
    signer: str | None  # the key's id, if it made a signature
    problems: tuple[str, ...]
    subjects: Mapping[str, str]  # file that was given -> the subject that it is


def sign(report: Report, key: Ed25519PrivateKey) -> dict[str, Any]:
    return signing.seal(key, PAYLOAD_TYPE, json.dumps(statement(report)).encode())


def statement(report: Report) -> dict[str, Any]:
    """A statement about the artifacts or, if there are none, about the report itself."""
    text = json.dumps(document.to_document(report)).encode()
    whole = _resource("report.json", hashlib.sha256(text).hexdigest())
    built = [source for source in report.built if source.artifact and source.manifest]
    if not built:
        subjects, kind, predicate = [whole], document.PREDICATE_TYPE, json.loads(text)
    else:
        whole |= {"mediaType": "application/json", "content": base64.b64encode(text).decode()}
        subjects, kind = [_resource(_name(source), source.artifact) for source in built], SLSA
        predicate = {
            "buildDefinition": {
                "buildType": "urn:kernel-identity:compile:v1",
                "externalParameters": {"builds": list(map(_parameters, built))},
                "resolvedDependencies": list(_dependencies(report, built)),
            },
            "runDetails": {
                "builder": {"id": "urn:kernel-identity", "version": {"identity": __version__}},
                "byproducts": [whole],
            },
        }
    return {"_type": STATEMENT, "subject": subjects, "predicateType": kind, "predicate": predicate}


def check_signature(
    envelope: signing.Envelope, keys: Sequence[Ed25519PublicKey], files: Mapping[str, str]
) -> SignatureCheck:
    """`files` maps names to their SHA-256. No payload is parsed before its signature holds."""
    signer = next((signing.key_id(key) for key in keys if envelope.is_from(key)), None)
    if signer is None:
        tried = " or ".join(f"{signing.key_id(key):.16}" for key in keys)
        problem = f"it is not signed by the key {tried}, or was changed after signing"
        return SignatureCheck(False, None, (problem,), {})
    if envelope.payload_type != PAYLOAD_TYPE:
        problem = f"its payload type is {envelope.payload_type!r:.80}, not {PAYLOAD_TYPE}"
        return SignatureCheck(False, signer, (problem,), {})
    if (subjects := _subjects(envelope.payload)) is None:
        return SignatureCheck(False, signer, ("its payload is not an in-toto v1 statement",), {})
    problems = tuple(
        f"{name} (sha256 {sha256:.12}) is not among its subjects"
        for name, sha256 in files.items()
        if sha256 not in subjects
    )
    matched = {name: subjects[sha256] for name, sha256 in files.items() if sha256 in subjects}
    return SignatureCheck(not problems, signer, problems, matched)


def _subjects(payload: bytes) -> dict[str, str] | None:
    try:
        said = json.loads(payload)
        subjects = {s["digest"].get("sha256"): str(s.get("name", "")) for s in said["subject"]}
        return subjects if said["_type"] == STATEMENT and subjects else None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return None


def _name(source: Source) -> str:
    return f"{source.name}.{source.arch}.{source.kind}"


def _resource(name: str, sha256: str | None, **annotations: str) -> dict[str, Any]:
    if sha256 is None:
        raise InputError(f"the identity of {name} is unknown, so no provenance can be signed")
    notes = {"annotations": annotations} if annotations else {}
    return {"name": name, "digest": {"sha256": sha256}, **notes}


def _parameters(source: Source) -> dict[str, Any]:
    fields = ("arch", "kind", "compiler", "options", "names")
    asked = {field: getattr(source, field) for field in fields}
    return {"subject": _name(source), "source": source.path, "key": source.key, **asked}


def _dependencies(report: Report, built: list[Source]) -> Iterator[dict[str, Any]]:
    files: dict[tuple[str, str | None], str] = {}
    for source in built:
        assert source.manifest is not None
        files[source.path, source.sha256] = "source"
        for name, sha256 in source.manifest.files.items():
            files.setdefault((locate(name, source.roots), sha256), "header")
    for compiler in report.compilers:
        for part in compiler.parts:
            files[f"{compiler.name} {compiler.version}: {part.name}", part.sha256] = "compiler"
    return (_resource(name, sha256, role=role) for (name, sha256), role in files.items())
