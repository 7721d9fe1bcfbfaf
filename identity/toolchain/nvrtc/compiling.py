"""From a job to NVRTC's request, and from its reply to an output."""

import codecs
import contextlib
import os
import re
from collections.abc import Sequence

from identity.artifacts import Kind
from identity.errors import CompileError, InputError
from identity.findings import Finding
from identity.headers.manifest import Unreadable, read_file
from identity.toolchain import tracked_options
from identity.toolchain.job import HIDDEN_PATH, HIDDEN_PATH_DECLARATION, Job, Output
from identity.toolchain.nvrtc import pool
from identity.toolchain.nvrtc.library import Library
from identity.toolchain.nvrtc.worker import PREPROCESSED, Reply, Request
from identity.toolchain.options import PRE_INCLUDE, take

BUILT_IN_HEADER = "__nv_nvrtc_builtin_header.h"
# The nvrtcResults that blame the input: an invalid option, a compile error, a bad name expression.
_INPUT_AT_FAULT = (5, 6, 10)
_MARKER = re.compile(rb'^#line \d+ "(.*)"$', re.MULTILINE)


def compile(library: Library, job: Job) -> Output:
    if job.hide_paths:
        job = _without_paths(library, job)
    wanted = [job.kind.upper(), "PTX"]
    findings: tuple[Finding, ...] = ()
    try:
        status, said, outputs, symbols = _run(library, job, wanted)
    except pool.Unavailable as error:
        remedy = "Restart the process, and allow it to start others."
        findings = (Finding("compiled-in-process", str(error), job.name, remedy=remedy),)
        status, said, outputs, symbols = pool.run_here(
            library, _request(library, _from_here(job), wanted)
        )
    log = said.decode(errors="replace")
    if status in _INPUT_AT_FAULT:
        raise CompileError(f"{_program(job)} does not compile for {job.arch}{_hint(log)}:", log)
    library.check(status)
    data, ptx = outputs
    if not data:
        raise InputError(f"with the options {' '.join(job.options)} there is no {job.kind}")
    return Output(
        data=data.removesuffix(b"\0") if job.kind is Kind.PTX else data,
        log=log,
        symbols={name: symbol.decode() for name, symbol in zip(job.names, symbols, strict=True)},
        ptx=None if job.kind is Kind.LTOIR else ptx or None,
        findings=findings,
    )


def _run(library: Library, job: Job, wanted: list[str], more: Sequence[str] = ()) -> Reply:
    # An option that we do not know may leave its mark on NVRTC, and so on the worker's next job.
    unknown = tracked_options.untracked(job.options, tracked_options.NVRTC, "")
    return pool.run(library, _request(library, job, wanted, more), job.directory, job.pwd, unknown)


def _request(library: Library, job: Job, wanted: list[str], more: Sequence[str] = ()) -> Request:
    options = [f"--gpu-architecture={job.arch}", *job.options, *more]
    options += [f"--include-path={root}" for root in job.roots[1:]]
    if library.is_reproducible:  # An older one has neither option, and no cache of its own.
        options.insert(1, "--no-cache")
        if not any("frandom-seed" in option for option in job.options):
            options.append(f"--frandom-seed={job.seed}")
    if job.kind is Kind.LTOIR and not {"-dlto", "--dlink-time-opt"} & {*job.options}:
        options.append("-dlto")
    return (
        job.source,
        os.fsencode(_program(job)),
        {os.fsencode(name): text for name, text in job.headers.items()},
        [os.fsencode(option) for option in options],
        [name.encode() for name in job.names],
        wanted,
    )


def _program(job: Job) -> str:
    """NVRTC looks for "quoted" headers in the folder of the program's name."""
    return os.path.join(job.roots[0], job.name)


def _from_here(job: Job) -> Job:
    """The job for a compiler that runs in this process's working directory."""
    if not job.directory or os.path.samefile(job.directory, "."):
        return job
    return job._replace(roots=tuple(os.path.join(job.directory, root) for root in job.roots))


def _without_paths(library: Library, job: Job) -> Job:
    """NVRTC does not let __FILE__ be defined, so we preprocess and replace its values."""
    try:
        (text,) = _run(library, job, [PREPROCESSED], ["-Xcudafe=-E"])[2]
    except pool.Unavailable as error:
        raise CompileError(str(error)) from error
    # The built-in header comes first, and NVRTC will put it there again.
    markers = list(_MARKER.finditer(text))
    last = max((n for n, at in enumerate(markers) if at[1] == BUILT_IN_HEADER.encode()), default=-1)
    if not (markers := markers[last + 1 :]):
        raise CompileError("NVRTC did not preprocess the source")
    text = text[markers[0].start() :].partition(b'\n#pragma nv_hdrstop\n#line 1 "__nv_name_map')[0]
    paths = b"|".join(map(re.escape, {marker[1] for marker in markers if marker[1]}))
    text = re.sub(
        rb'(?m)^(#line .*)|"(?:%s)"' % paths, lambda m: m[1] or HIDDEN_PATH.encode(), text
    )
    if re.search(paths, _MARKER.sub(b"", text)):
        raise CompileError("a path is part of another literal")
    options = (*take(job.options, *PRE_INCLUDE)[1], "-w", f"-D__builtin_FILE()={HIDDEN_PATH}")
    return job._replace(source=HIDDEN_PATH_DECLARATION + text, options=options)


def _hint(log: str) -> str:
    """NVRTC calls a byte-order mark an unrecognized token, and prints nothing to see."""
    for path in re.findall(r"^(.*)\(1\): error.*unrecognized token", log, re.MULTILINE):
        with contextlib.suppress(Unreadable):
            if (seen := read_file(path)) and seen.data.startswith(codecs.BOM_UTF8):
                return f", as {path} starts with a byte-order mark; save it without one"
    return ""
