"""One compile, and the evidence that its output belongs to the manifest made beside it.

The analyser and the compiler each read the headers for themselves, at the same time. Their results
go together only if nothing that either could have read changed in the meantime.
"""

import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import cache
from typing import NamedTuple

from identity.artifacts import Kind
from identity.cache.keys import Location, working_directory
from identity.files import SETTLING_NS, is_settled, stamp
from identity.findings import Finding
from identity.headers.manifest import Reader, Seen, Unreadable, locate, read_file
from identity.toolchain.job import Analysis, Job, Output, Toolchain

# Most small kernels are analysed in this time. For the rest, it lets files settle that were
# written just before the call.
_HEAD_START = 1.2 * SETTLING_NS / 1e9


class Built(NamedTuple):
    output: Output
    reader: Reader
    location: Location | None
    findings: tuple[Finding, ...]  # empty if it may be cached


def build(toolchain: Toolchain, job: Job, on_refusal: Callable[[], None]) -> Built:
    """`on_refusal` is called, from any thread, once the analyser finds that it cannot be cached."""
    reader, directory = Reader(job.roots), working_directory()
    pending: Future[Analysis] = Future()

    def analyse() -> None:
        try:
            pending.set_result(toolchain.analyse(job, reader))
        except BaseException as error:
            pending.set_result(Analysis((_analyser_failed(job, error),), uses_paths=False))
        if pending.result().findings:
            on_refusal()

    threading.Thread(target=analyse, name="identity-analyser", daemon=True).start()
    analysed_first = bool(wait([pending], _HEAD_START).done)
    started = time.time_ns()
    try:
        output = toolchain.compile(job)
    except Exception:
        # If the program exited now, the analyser's temporary files would be left behind.
        wait([pending])
        raise
    analysis = pending.result()

    def is_recent(status: os.stat_result) -> bool:
        return status.st_ctime_ns > started if analysed_first else not is_settled(status, started)

    findings = (*_unknown_parts(toolchain), *analysis.findings) or _changed(reader)
    paths = [locate(name, job.roots) for name in reader.seen]
    if not findings and any(map(_may_have_changed(is_recent), paths)):
        # A header may have appeared and gone unseen, or someone may only be writing logs beside the
        # source. To tell which, we compile again, and check the files before and after that.
        first, output = output, toolchain.compile(job)
        findings = _changed(reader) or (() if first.data == output.data else (_moving(job.name),))
    findings = findings or tuple(_unlisted(output, reader))

    location = None
    if analysis.uses_paths or _shows_paths(job, reader, output.data):
        pinned = analysis.uses_paths or _shows(job, output.data, [directory])
        location = Location(job.roots, directory if pinned else None)
    return Built(output, reader, location, findings)


def _analyser_failed(job: Job, error: BaseException) -> Finding:
    message = f"the header analyser failed: {error!r}"
    return Finding("analyser-failed", message, job.name, remedy="Please report this.")


def _unknown_parts(toolchain: Toolchain) -> Iterator[Finding]:
    for part in toolchain.compiler.parts:
        if part.sha256 is None:
            message = f"{part.name} was deleted or replaced after it was loaded, or is unreadable"
            yield Finding("unknown-compiler", message, part.path, remedy="Restart the process.")


def _moving(file: str) -> Finding:
    message = "the files changed while the compiler ran"
    return Finding("changed-during-compile", message, file, remedy="Compile again.")


def _changed(reader: Reader) -> tuple[Finding, ...]:
    for name, before in reader.seen.items():
        path = locate(name, reader.roots)
        if not _is_still(path, before):
            return (_moving(path),)
    return ()


def _is_still(path: str, before: Seen | None) -> bool:
    """The stamp is compared too, because an edit that was undone may still have been compiled."""
    try:
        if before is None:
            return not os.path.exists(path) or os.path.isdir(path)
        if before.settled:
            return stamp(os.stat(path)) == before.stamp
        now = read_file(path)
        return now is not None and (now.stamp, now.sha256) == (before.stamp, before.sha256)
    except (OSError, Unreadable):
        return False


def _may_have_changed(is_recent: Callable[[os.stat_result], bool]) -> Callable[[str], bool]:
    """A test of whether a path may lately have led to something other than it does now."""

    @cache
    def suspect(path: str) -> bool:
        parent = os.path.dirname(path)
        if parent == path:
            return False
        if suspect(parent):
            return True
        try:
            folder_changed = is_recent(os.stat(parent or "."))
        except OSError:
            return False
        try:
            entry = os.lstat(path)
            if stat.S_ISLNK(entry.st_mode) and suspect(os.path.join(parent, os.readlink(path))):
                return True
        except OSError:
            return folder_changed
        # Moving a folder into place marks both it and its parent; work inside marks only one.
        return is_recent(entry) and (folder_changed or not stat.S_ISDIR(entry.st_mode))

    return suspect


def _unlisted(output: Output, reader: Reader) -> Iterator[Finding]:
    """Files that the compiler says it read, but that the manifest lacks."""
    listed = {seen.inode for seen in reader.seen.values() if seen}
    for path in sorted(output.read or ()):
        if not os.path.exists(path) or stamp(os.stat(path))[:2] not in listed:
            message = "the compiler read this file, but the manifest does not have it"
            yield Finding("manifest-incomplete", message, path, remedy="Please report this.")


def _shows_paths(job: Job, reader: Reader, data: bytes) -> bool:
    # Other kinds are compressed or encoded, so a path in them cannot be found.
    if job.kind not in (Kind.CUBIN, Kind.PTX):
        return True
    files = [locate(name, job.roots) for name, seen in reader.seen.items() if seen]
    paths = map(os.path.normpath, [os.path.join(job.roots[0], job.name), *files])
    # The compiler may spell the folders differently, so we look only for the last part of each
    # path. Its slash is kept, so that <tuple> is not mistaken for part of a symbol.
    return _shows(job, data, {path[max(path.rfind("/"), 0) :] for path in paths})


def _shows(job: Job, data: bytes, texts: Iterable[str]) -> bool:
    needles = [os.fsencode(text) for text in texts]
    # PTX spells a string as a list of numbers, such as {107, 46, 99, 117}.
    if job.kind is Kind.PTX:
        needles += [", ".join(map(str, needle)).encode() for needle in needles]
    return any(needle in data for needle in needles)
