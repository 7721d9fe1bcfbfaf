"""Sets the analyser up to do as NVRTC does."""

import os
import re
from functools import lru_cache, partial

from identity.artifacts import Kind
from identity.errors import ToolchainError
from identity.findings import Finding
from identity.headers.analyser import Analyser
from identity.headers.dialect import MACRO_PROBE, Dialect
from identity.headers.manifest import Reader, rooted
from identity.headers.refusal import Refusal
from identity.headers.search import Header, NvrtcSearch
from identity.toolchain import tracked_options
from identity.toolchain.discovery import REPRODUCIBLE
from identity.toolchain.job import Analysis, Job
from identity.toolchain.nvrtc import pool
from identity.toolchain.nvrtc.library import Library
from identity.toolchain.nvrtc.worker import PREPROCESSED
from identity.toolchain.options import PRE_INCLUDE, WHITE_SPACE, has, take


def analyse(library: Library, job: Job, reader: Reader, toolkit_roots: int) -> Analysis:
    if not library.is_reproducible:
        return Analysis((_too_old(library, job),))
    if findings := tracked_options.untracked_in(job, tracked_options.NVRTC):
        return Analysis(findings)
    try:
        dialect = _dialect_of(library, job)
    except Refusal as refusal:
        return Analysis((refusal.finding(job.name),))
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
        forced=[name.rstrip(WHITE_SPACE) for name in take(job.options, *PRE_INCLUDE)[0]],
        names=job.names,
        options=job.options,
    )
    return Analysis(tuple(analyser.findings), analyser.uses_paths, frozenset(analyser.line_names))


def _too_old(library: Library, job: Job) -> Finding:
    message = "NVRTC {}.{} draws some names at random, so its output is not reproducible"
    remedy = "Set CUDA_HOME or IDENTITY_NVRTC to CUDA {}.{} or later.".format(*REPRODUCIBLE)
    return Finding("compiler-too-old", message.format(*library.release), job.name, remedy=remedy)


def _dialect_of(library: Library, job: Job) -> Dialect:
    options = take(job.options, *PRE_INCLUDE)[1]
    lto = ("-dlto",) if job.kind is Kind.LTOIR else ()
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
    words = [os.fsencode(word) for word in (*options, "--no-cache", "-w", f"-Xcudafe={mode}")]
    try:
        # It reports failure in any case, as there is no code.
        _, log, (output,), _ = pool.run(
            library, (text.encode("latin-1"), b"probe", {}, words, [], [PREPROCESSED])
        )
    except (pool.Unavailable, ToolchainError) as error:
        reason = str(error).splitlines()[0]
        raise Refusal(
            f"NVRTC cannot be asked for its macros: {reason}", "compiler-probe"
        ) from error
    return output.decode("latin-1"), log.decode(errors="replace")
