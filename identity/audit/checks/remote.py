"""Findings that follow from the state of the remote."""

from collections.abc import Iterator

from identity.audit.model import RemoteHealth
from identity.cache.shared.problems import finding
from identity.findings import Finding, Severity
from identity.text import abridged, count, some

_DAMAGED_SHOWN = 5


def check(remote: RemoteHealth) -> Iterator[Finding]:
    name = f"the remote cache {remote.url or ''}".rstrip()
    if not remote.used:
        yield finding("remote-unused", f"{name} is not asked: the cache is off", Severity.INFO)
        return
    for code, what, problem in (
        ("remote-misconfigured", "cannot be used", remote.setting_problem),
        ("remote-bad-keys", "cannot be used", remote.key_problem),
        ("remote-unreadable", "cannot be read", remote.read_problem),
        ("remote-unwritable", "cannot be written", remote.write_problem),
    ):
        if problem:
            yield finding(code, f"{name} {what}: {problem}", Severity.ERROR)
    listed = f"of the {count(remote.listed, 'entry', 'entries')} listed in {remote.url}"
    strangers = sum(remote.untrusted.values())
    # A signer can still fill the remote, as one does after a change of keys.
    is_useless = strangers + len(remote.damaged) == remote.listed and not remote.signer
    severity = Severity.ERROR if is_useless else Severity.WARNING
    if strangers:
        keys = some([f"{key} ({entries})" for key, entries in sorted(remote.untrusted.items())])
        message = f"{strangers} {listed} will not be served, as their key is not trusted: {keys}"
        yield finding("remote-untrusted", message, severity)
    if remote.damaged:
        lines = abridged([f"{path}: {why}" for path, why in remote.damaged.items()], _DAMAGED_SHOWN)
        headline = f"{len(remote.damaged)} {listed} will not be served, because of damage:"
        yield finding("remote-damaged", "\n".join([headline, *lines]), severity)
    if remote.is_new and not remote.write_problem:
        yield finding(
            "remote-empty", f"{name} does not exist; a push will create it", Severity.INFO
        )
    # To a reader of S3, this is the only sign of a misspelt prefix.
    elif remote.url and not (remote.listed or remote.more or remote.read_problem or remote.signer):
        yield finding("remote-empty", f"{name} holds no entry", Severity.INFO)
