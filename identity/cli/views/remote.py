"""The remote's part of a report."""

from collections.abc import Iterator

from identity.audit.model import RemoteHealth, Report
from identity.cli.views.layout import Row, Section
from identity.text import count


def sections(report: Report) -> list[Section]:
    return [Section("Remote", list(_rows(report.remote)))] if report.remote else []


def _rows(remote: RemoteHealth) -> Iterator[Row]:
    if remote.url:
        yield "url", remote.url
    yield "state", _state(remote)
    if remote.url and (remote.listed or not remote.read_problem):
        more = ", and it holds more objects" if remote.more else ""
        yield "listed", count(remote.listed, "entry", "entries") + more
    if remote.listed:
        untrusted, damaged = sum(remote.untrusted.values()), len(remote.damaged)
        unread = remote.listed - remote.trusted - untrusted - damaged
        states = f"{remote.trusted} trusted, {untrusted} untrusted, {damaged} damaged"
        yield "examined", f"{remote.listed - unread}: {states}"


def _state(remote: RemoteHealth) -> str:
    if not remote.used:
        return "turned off"
    if problem := remote.setting_problem or remote.key_problem:
        return f"not used: {problem}"
    if remote.read_problem:
        return f"not readable: {remote.read_problem}"
    if not remote.signer:
        return "readable; this machine has no signing key, so it does not push"
    state = "not created yet" if remote.is_new else "readable"
    if remote.write_problem:
        return f"{state}, not writable: {remote.write_problem}"
    return f"{state}, writable, with the key {remote.signer}"
