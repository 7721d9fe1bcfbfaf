"""Whose signatures count here, and which key this machine signs with."""

import os
from collections.abc import Sequence

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from identity import settings, signing
from identity.cache.shared.container import Trusted
from identity.errors import InputError

SIGNING_KEY, TRUSTED_KEYS = "IDENTITY_SIGNING_KEY", "IDENTITY_TRUSTED_KEYS"


def signing_key(path: str | None = None) -> Ed25519PrivateKey | None:
    path = path or settings.text(SIGNING_KEY)
    return signing.private_key(path) if path else None


def trusted_keys(paths: Sequence[str] = ()) -> Trusted:
    """Those at `paths`; without any, those of the settings, this machine's own among them."""
    keys = []
    if not paths:
        paths = (settings.text(TRUSTED_KEYS) or "").split(os.pathsep)
        if any("," in path and not os.path.exists(settings.expand_home(path)) for path in paths):
            raise InputError(f"{TRUSTED_KEYS} has a comma; separate its files with {os.pathsep!r}")
        keys = [own.public_key()] if (own := signing_key()) else []
    keys += [signing.public_key(path) for path in paths if path]
    if not keys:
        raise InputError(f"no key is trusted; set {TRUSTED_KEYS} to the signer's .pub file")
    return {signing.key_id(key): key for key in keys}
