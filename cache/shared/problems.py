"""What can be wrong with the remote. An audit and a job's own report give the same findings."""

from identity.findings import Finding, Severity

_REMEDIES = {
    "remote-misconfigured": "Mend that, or unset IDENTITY_REMOTE.",
    "remote-bad-keys": "Set IDENTITY_TRUSTED_KEYS to the .pub files of `identity keygen`, and "
    "IDENTITY_SIGNING_KEY, where kernels may be pushed, to a private key's file.",
    "remote-unreadable": "Check IDENTITY_REMOTE, the network or the mount, and that the "
    "credentials may list and get.",
    "remote-unwritable": "Let this user write there, or unset IDENTITY_SIGNING_KEY to only read.",
    "remote-untrusted": "If the signer is yours, add its .pub file to IDENTITY_TRUSTED_KEYS. "
    "If not, find out who can write to the remote.",
    "remote-damaged": "Run `identity cache warm` with the signer's key, or delete the objects.",
    "remote-empty": "Check IDENTITY_REMOTE, and fill the remote with `identity cache warm`.",
    "remote-unused": "Unset IDENTITY_NO_CACHE to use it.",
}


def finding(code: str, message: str, severity: Severity = Severity.WARNING) -> Finding:
    return Finding(code, message, None, None, severity, _REMEDIES[code])
