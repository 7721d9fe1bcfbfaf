"""Ed25519 keys in PEM files, and DSSE envelopes."""

import base64
import hashlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from identity import settings
from identity.errors import InputError

_PEM = serialization.Encoding.PEM
_MAX_KEY_BYTES = 1 << 16
_KEY_AS_TEXT = re.compile("-----BEGIN|MC4CAQAw|LS0tLS1CRUdJT")  # PEM, its body, and PEM in base64


def generate(path: Path) -> Path:
    """Write a new private key to `path`; return the path of its public key. Never overwrites."""
    key, public_path = Ed25519PrivateKey.generate(), Path(f"{path}.pub")
    private = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public = key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    _create(path, private, 0o600)
    try:
        _create(public_path, public, 0o644)
    except InputError:
        path.unlink()
        raise
    return public_path


def _create(path: Path, data: bytes, mode: int) -> None:
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
    except FileExistsError:
        raise InputError(f"{path} exists, and a key is never overwritten; choose another") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error


def private_key(path: str | Path) -> Ed25519PrivateKey:
    data = _read(path)
    try:
        key = serialization.load_pem_private_key(data, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path} is not an unencrypted Ed25519 private key in PEM; see keygen")
    return key


def public_key(path: str | Path) -> Ed25519PublicKey:
    data = _read(path)
    try:
        key = serialization.load_pem_public_key(data)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(f"{path} is not an Ed25519 public key in PEM, as keygen's .pub file is")
    return key


def _read(path: str | Path) -> bytes:
    # CI systems hand out secrets as variables, and "cannot be read" would print this one.
    if _KEY_AS_TEXT.search(str(path)):
        raise InputError("a key was given as text; write it to a file, and give the file's path")
    try:
        with open(settings.expand_home(str(path)), "rb") as file:
            return file.read(_MAX_KEY_BYTES)
    except OSError as error:
        remedy = _how_to_read(error.filename) if isinstance(error, PermissionError) else ""
        raise InputError(f"the key {path} cannot be read: {error.strerror}{remedy}") from error


def _how_to_read(path: str) -> str:
    """A mounted secret belongs to root, whoever the container runs as."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return (
        f"; it has mode {status.st_mode & 0o777:o}, uid {status.st_uid} and gid {status.st_gid}, "
        f"so let uid {os.geteuid()} or its group read it (in a pod, set fsGroup)"
    )


def key_id(key: Ed25519PublicKey) -> str:
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()


def is_signed(key: Ed25519PublicKey, signature: bytes, message: bytes) -> bool:
    try:
        key.verify(signature, message)
    except InvalidSignature:
        return False
    return True


class Envelope(NamedTuple):
    """A DSSE envelope. Its key ids are not signed, so they are written but never believed."""

    payload_type: str
    payload: bytes
    signatures: tuple[bytes, ...]

    @classmethod
    def parse(cls, document: Any, name: object) -> "Envelope":
        try:
            signatures = tuple(unbase64(entry["sig"]) for entry in document["signatures"])
            payload_type = document["payloadType"].encode().decode()
            return cls(payload_type, unbase64(document["payload"]), signatures)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InputError(
                f"{name} is damaged, or is not a DSSE envelope such as audit --sign writes"
            ) from None

    def is_from(self, key: Ed25519PublicKey) -> bool:
        message = _preamble(self.payload_type, self.payload)
        return any(is_signed(key, signature, message) for signature in self.signatures)


def seal(key: Ed25519PrivateKey, payload_type: str, payload: bytes) -> dict[str, Any]:
    """A DSSE envelope, as its JSON value."""
    signature = base64.b64encode(key.sign(_preamble(payload_type, payload))).decode()
    return {
        "payloadType": payload_type,
        "payload": base64.b64encode(payload).decode(),
        "signatures": [{"keyid": key_id(key.public_key()), "sig": signature}],
    }


def _preamble(payload_type: str, payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding, which puts the type under the signature too."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def unbase64(text: str) -> bytes:
    """DSSE allows both alphabets."""
    standard = text.replace("-", "+").replace("_", "/")
    return base64.b64decode(standard + "=" * (-len(text) % 4), validate=True)
