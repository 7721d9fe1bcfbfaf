"""One compile, and the evidence that its output belongs to the manifest made beside it.

The analyser and the compiler each read the headers for themselves, at the same time. Their results
go together only if nothing that either could have read changed in the meantime.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from identity.artifacts import Kind
from identity.cache.compiling import changes, failures
from identity.cache.compiling.ties import location_of
from identity.cache.keys import Location
from identity.errors import CompileError, IdentityError
from identity.findings import Finding
from identity.headers.manifest import Reader, locate, rooted
from identity.toolchain import placement, scratch
from identity.toolchain.job import Analysis, Job, Output, Toolchain, changed_during_compile


class Built(NamedTuple):
    output: Output
    reader: Reader
    location: Location | None
    findings: tuple[Finding, ...]  # empty if it may be cached


def build(toolchain: Toolchain, job: Job, on_refusal: Callable[[], None]) -> Built:
    """`on_refusal` is called, from any thread, once the analyser finds that it cannot be cached."""
    job = placement.place(job)
    # Other commands of a build write their outputs into these folders while this one runs.
    folders = "", *job.roots, *placement.paths_in(job.options)
    busy = [os.path.join(job.directory, root) for root in folders]
    with contextlib.closing(changes.Clock(busy if job.is_command else [])) as clock:
        return _build(toolchain, job, clock, on_refusal)


def foreseen(toolchain: Toolchain, job: Job) -> tuple[Finding, ...]:
    """The findings of a build that are known without compiling."""
    job = placement.place(job)
    return _analyse(toolchain, job, Reader(job.roots, job.directory)).findings


def _build(
    toolchain: Toolchain, job: Job, clock: changes.Clock, on_refusal: Callable[[], None]
) -> Built:
    reader = Reader(job.roots, job.directory)
    analysis = Analysis((_analyser_failed(job, "it did not finish"),))
    pathless: bytes | None = None

    def prepare() -> None:
        nonlocal analysis, pathless
        analysis = _analyse(toolchain, job, reader)
        if analysis.findings:
            on_refusal()
        clock.wait()
        pathless = _compile_without_paths(toolchain, job, analysis)
        scratch.clear_abandoned()

    try:
        with _meanwhile(prepare):
            clock.wait()
            output = toolchain.compile(job)
    except CompileError as error:
        error.findings = failures.causes(toolchain, reader, analysis, error.log)
        raise

    findings = analysis.findings or output.findings
    paths = [*map(reader.path, _unproven(job, reader, analysis)), *_other_paths(toolchain, job)]
    findings = findings or _changed(changes.first_changed(reader))
    if not findings and clock.first_suspect(paths):
        # A header may have come and gone unseen, or someone may only be writing logs beside the
        # source. Times cannot tell which, so we compile again while we watch the names.
        with changes.watching(paths) as first_suspect:
            output = toolchain.compile(job)
            pathless = _compile_without_paths(toolchain, job, analysis)
            findings = output.findings or _changed(changes.first_changed(reader) or first_suspect())
    findings = findings or tuple(unlisted(output.read or frozenset(), reader, analysis))
    return Built(output, reader, location_of(job, reader, analysis, output, pathless), findings)


@contextlib.contextmanager
def _meanwhile(work: Callable[[], None]) -> Iterator[None]:
    thread = threading.Thread(target=work, name="identity-analyser", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The process has all the threads that it may have, or is exiting.
        work()
        yield
        return
    try:
        yield
    except Exception:
        # If the program exited now, the analyser's temporary files would be left behind.
        thread.join()
        raise
    thread.join()


def _analyse(toolchain: Toolchain, job: Job, reader: Reader) -> Analysis:
    try:
        analysis = toolchain.analyse(job, reader)
        return analysis._replace(findings=(*_unknowns(toolchain, job, reader), *analysis.findings))
    except Exception as error:
        return Analysis((_analyser_failed(job, repr(error)),))


def _analyser_failed(job: Job, reason: str) -> Finding:
    message = f"the header analyser failed: {reason}"
    return Finding("analyser-failed", message, job.name, remedy="Please report this.")


def _compile_without_paths(toolchain: Toolchain, job: Job, analysis: Analysis) -> bytes | None:
    """The PTX that the source gives if __FILE__ has no value, where that can tell us anything."""
    # A second compile would double the cost of a build, and relative paths make it needless.
    if not analysis.uses_paths or analysis.findings or job.kind is Kind.LTOIR or job.is_command:
        return None
    kind = Kind.PTX if job.kind is Kind.CUBIN else job.kind
    try:
        return toolchain.compile(job._replace(hide_paths=True, kind=kind)).ptx
    except IdentityError:
        return None


def _unknowns(toolchain: Toolchain, job: Job, reader: Reader) -> Iterator[Finding]:
    for part in toolchain.compiler.parts:
        if part.sha256 is None:
            message = f"{part.name} was deleted or replaced after it was loaded, or is unreadable"
            yield Finding("unknown-compiler", message, part.path, remedy="Restart the process.")
    if not job.directory and not all(
        os.path.isabs(locate(name, job.roots)) for name in reader.seen
    ):
        message = "headers are looked for in the working directory, and no path leads to that"
        yield Finding("unknown-directory", message, job.name, remedy="Run from another folder.")


def _unproven(job: Job, reader: Reader, analysis: Analysis) -> list[str]:
    """The names at which a change could have reached the output unnoticed.

    A header that came and went is in nvcc's list of what it read, unless it was only probed for.
    """
    probed = tuple(analysis.probed)
    return [
        name
        for name, seen in reader.seen.items()
        if seen or name.endswith(probed) or not job.is_command
    ]


def _other_paths(toolchain: Toolchain, job: Job) -> list[str]:
    """The compiler's own files, and the names of the folder in which it runs."""
    files = (os.path.abspath(part.path) for part in toolchain.compiler.parts if part.path)
    folders = {job.directory, job.pwd} - {placement.NEUTRAL_NAME} if job.directory else ()
    return [*files, *folders]


def _changed(path: str | None) -> tuple[Finding, ...]:
    return (changed_during_compile(path),) if path else ()


def unlisted(read: frozenset[str], reader: Reader, analysis: Analysis) -> Iterator[Finding]:
    """Files that the compiler says it read, but that the manifest lacks."""
    listed = {seen.inode for seen in reader.seen.values() if seen}
    # A compiler also lists the names that #line gives, whether they are files or not.
    for path in sorted(read - analysis.line_names):
        if (inode := _inode(reader, path)) is None:
            yield changed_during_compile(path)
        elif inode not in listed:
            message = "the compiler read this file, but the manifest does not have it"
            yield Finding("manifest-incomplete", message, path, remedy="Please report this.")


def included(output: Output, reader: Reader) -> dict[str, bool] | None:
    """The headers of the dependency file by their rooted names, which hold in another checkout."""
    if output.included is None:
        return None
    found = {name: seen for name, seen in reader.seen.items() if seen}
    by_path = {locate(name, reader.roots): name for name in found}
    by_inode: dict[object, str] = {seen.inode: name for name, seen in found.items()}

    def name_of(path: str) -> str:
        name = by_path.get(path) or by_inode.get(_inode(reader, path))
        # Only an output that is not cached can have a header that the analyser did not reach.
        return name or rooted(0, os.path.join(reader.directory, path))

    return {name_of(path): is_system for path, is_system in output.included.items()}


def _inode(reader: Reader, path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(os.path.join(reader.directory, path))
    except OSError:
        return None
    return status.st_dev, status.st_ino
