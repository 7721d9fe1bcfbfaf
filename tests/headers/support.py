"""What the analyser's tests share."""

import pytest

from identity import toolchain
from identity.cache.compiling.arguments import make_job
from identity.errors import ToolchainError
from identity.files import FileHashes
from identity.headers.manifest import Reader

_HASHES = FileHashes()


def tools(compiler="nvrtc"):
    """The toolchain. NVRTC is required; a test of another is skipped where it is missing."""
    try:
        return toolchain.select(compiler, _HASHES)
    except ToolchainError as error:
        if compiler == "nvrtc" or "was not found" not in str(error):
            raise
        pytest.skip(str(error))


def job_of(source, compiler="nvrtc", *, include_dirs=(), options=(), headers=None, names=()):
    return make_job(
        tools(compiler), source, "k.cu", "sm_90", "ptx", include_dirs, options, headers, names
    )


def analyse(source, compiler="nvrtc", **arguments):
    """The analysis, without a compile, and the reader that it used."""
    job = job_of(source, compiler, **arguments)
    reader = Reader(job.roots)
    return tools(compiler).analyse(job, reader), reader


def codes(source, compiler="nvrtc", **arguments):
    return [finding.code for finding in analyse(source, compiler, **arguments)[0].findings]


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
