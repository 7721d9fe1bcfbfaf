"""Sets the analyser up to do as NVRTC does."""

import contextlib
import os
import re
import tempfile
import threading
from functools import lru_cache, partial

from identity.artifacts import Kind
from identity.headers.analyser import Analyser
from identity.headers.dialect import MACRO_PROBE, Dialect
from identity.headers.manifest import Reader, rooted
from identity.headers.refusal import Refusal
from identity.headers.search import Header, NvrtcSearch
from identity.toolchain import tracked_options
from identity.toolchain.job import Analysis, Job
from identity.toolchain.nvrtc.library import Library
from identity.toolchain.options import DEBUG, has, take

_PRE_INCLUDE = (
    "-include",
    "--include",
    "--pre-include",
    "-pre-include",
    "--preinclude",
    "-preinclude",
)


def analyse(library: Library, job: Job, reader: Reader, toolkit_roots: int) -> Analysis:
    if findings := tracked_options.untracked(job.options, tracked_options.NVRTC, job.name):
        return Analysis(findings, uses_paths=False)
    try:
        dialect = _dialect_of(library, job)
    except Refusal as refusal:
        return Analysis((refusal.finding(job.name),), uses_paths=False)
    program = os.path.join(job.roots[0], job.name)
    search = NvrtcSearch(
        reader,
        program,
        job.headers,
        first_toolkit_root=len(job.roots) - toolkit_roots,
        beside=not has(job.options, "no-source-include"),
    )
    analyser = Analyser(dialect, search)
    analyser.run(
        Header(program, job.source, None, rooted(0, "")),
        forced=take(job.options, *_PRE_INCLUDE)[0],
        names=job.names,
        options=job.options,
    )
    debug = has(job.options, *DEBUG)
    return Analysis(
        tuple(analyser.findings), analyser.uses_paths or debug or job.kind is Kind.LTOIR
    )


def prepare(library: Library, job: Job) -> None:
    """Ask NVRTC our questions now. It parses one program at a time, so later ones would wait."""
    if not tracked_options.untracked(job.options, tracked_options.NVRTC, job.name):
        with contextlib.suppress(Refusal):
            _dialect_of(library, job)


def _dialect_of(library: Library, job: Job) -> Dialect:
    options = take(job.options, *_PRE_INCLUDE)[1]
    lto = ("-dlto",) if job.kind is Kind.LTOIR else ()
    with _lock:
        return _dialect(library, (f"--gpu-architecture={job.arch}", *options, *lto))


@lru_cache(maxsize=16)
def _dialect(library: Library, options: tuple[str, ...]) -> Dialect:
    listing, _ = _front_end(library, options, "--list_macros", MACRO_PROBE)
    fixed = take(options, "-D", "-U", "--define-macro", "--undefine-macro")[1]
    dialect = Dialect(listing, partial(_preprocess, library, fixed), _answers(library, fixed))
    dialect.ask_the_usual()
    return dialect


@lru_cache(maxsize=16)
def _answers(library: Library, options: tuple[str, ...]) -> dict[str, int]:
    return {}


def _preprocess(library: Library, options: tuple[str, ...], text: str) -> str:
    output, log = _front_end(library, options, "-E", text)
    if re.search(r"\berror( #\S+)?:", log):
        raise Refusal(f"NVRTC rejects this condition: {log.strip().splitlines()[0]}")
    return output


def _front_end(library: Library, options: tuple[str, ...], mode: str, text: str) -> tuple[str, str]:
    """The output and log of NVRTC's front end in one of its preprocessing modes."""
    try:
        with (
            tempfile.NamedTemporaryFile(prefix="identity-") as file,
            library.program(text.encode("latin-1"), "probe", {}) as program,
        ):
            # It reports failure in any case, as there is no code.
            modes = [f"-Xcudafe={mode}", f"-Xcudafe=--output={file.name}"]
            program.compile([*options, "--no-cache", "-w", *modes])
            return file.read().decode("latin-1"), program.log()
    except OSError as error:
        raise Refusal(f"NVRTC cannot be asked for its macros: {error}", "compiler-probe") from error


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()


_lock = threading.Lock()
os.register_at_fork(after_in_child=_new_lock)
