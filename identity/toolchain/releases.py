"""Whether a compiler's parts and headers are of its own CUDA release.

Only the major and minor number count, since the packages of one release differ in the third.
"""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache

from identity.findings import Finding
from identity.libraries import Binary
from identity.toolchain import discovery
from identity.toolchain.discovery import Found
from identity.toolchain.job import Compiler, Toolchain

Release = tuple[int, int]

_TOOLKIT_PARTS = ("cicc", "ptxas", "fatbinary", "libnvvm")
_BANNER = re.compile(rb"Cuda compilation tools, release \d+\.\d+, V(\d+\.\d+[\d.]*)\D")
_CHUNK = 1 << 20
_OVERLAP = 128  # This is longer than a banner, so one that spans two chunks is still seen whole.
_CRT_WHEEL = "nvidia_cuda_crt"
# These require each other and the runtime's headers in any version, so pip readily mixes them.
_NVCC_WHEELS = ("nvidia_cuda_nvcc", "nvidia_nvvm", _CRT_WHEEL)


def release(version: str | None) -> Release | None:
    """The major and minor number of a version."""
    match = re.search(r"(\d+)\.(\d+)", version or "")
    return (int(match[1]), int(match[2])) if match else None


def prefer_matching(first: Found, others: Iterator[Found]) -> Found:
    """The first nvcc, unless it is a mix of releases and a later one is not.

    A mix still compiles some sources, so it is used if there is nothing better.
    """
    if len(mixed := _releases_of_nvcc(first.path)) > 1:
        for other in others:
            found = _releases_of_nvcc(other.path)
            if len(found) == 1 and found[0] >= discovery.REPRODUCIBLE:
                spelt = " and ".join(f"{major}.{minor}" for major, minor in mixed)
                why = f"the first nvcc ({first.reason}) mixes CUDA {spelt}"
                return Found(other.path, f"{other.reason}, as {why}")
    return first


def _releases_of_nvcc(path: str) -> list[Release]:
    """Those of its headers and its wheels. A cache hit asks this, so nvcc is neither run nor read.

    Any other installer than pip keeps nvcc and its headers together.
    """
    wheels = discovery.wheels_beside(path)
    found = {release(wheels.get(name)) for name in _NVCC_WHEELS}
    found.add(discovery.header_release(*discovery.own_headers(path)))
    return sorted(filter(None, found))


def mismatches(tools: Toolchain) -> Iterator[Finding]:
    yield from part_mismatches(tools)
    yield from header_mismatches(tools.compiler, tools.include_dirs)


def header_mismatches(compiler: Compiler, folders: Iterable[str]) -> Iterator[Finding]:
    for folder in dict.fromkeys(map(os.path.realpath, folders)):
        headers = discovery.header_release(folder)
        if headers and headers != release(compiler.version):
            yield Finding(
                "headers-mismatch",
                "{} {} is used with the headers of CUDA {}.{}".format(
                    compiler.name, compiler.version, *headers
                ),
                folder,
                remedy="Install the compiler and the headers of one release.",
            )


def part_mismatches(tools: Toolchain) -> Iterator[Finding]:
    compiler = tools.compiler
    if not (own := release(compiler.version)):
        return
    versions = {p.name: _version_of(p) for p in compiler.parts if p.name in _TOOLKIT_PARTS}
    if compiler.name == "nvcc":
        versions["the crt headers"] = _crt_version(tools.include_dirs)
    if others := [f"{name} {v}" for name, v in versions.items() if v and release(v) != own]:
        yield Finding(
            "compiler-mismatch",
            f"{compiler.name} {compiler.version.split()[0]} is used with parts of another release: "
            + ", ".join(others),
            compiler.parts[0].path,
            remedy=_remedy(compiler.name, discovery.header_release(*tools.include_dirs) or own),
        )


def _remedy(tool: str, wanted: Release) -> str:
    """The compiler is the one to move, since PyTorch pins the wheel that has the headers."""
    # In CUDA 13.0, the nvcc extra leaves the other two at any version.
    extras, version = ",".join(sorted({tool, "crt", "nvcc", "nvvm"})), "{}.{}".format(*wanted)
    return (
        f"Install every part from CUDA {version}, as pip install "
        f"'cuda-toolkit[{extras}]=={version}.*' does, or set CUDA_HOME to a whole toolkit."
    )


@cache
def _version_of(part: Binary) -> str | None:
    """The version in the file's own banner. cicc has no --version, and a library cannot be run."""
    try:
        with open(part.path or "", "rb") as file:
            # The banner comes after the code, so a search from the end reads far less.
            for start in reversed(range(0, os.fstat(file.fileno()).st_size, _CHUNK)):
                file.seek(start)
                if match := _BANNER.search(file.read(_CHUNK + _OVERLAP)):
                    return match[1].decode()
    except OSError:
        return None
    return None


def _crt_version(folders: Iterable[str]) -> str | None:
    """nvcc's own headers name no release, so it is known only where one wheel installed them."""
    for folder in map(os.path.realpath, folders):
        if os.path.isdir(f"{folder}/crt"):
            return discovery.wheels_beside(folder).get(_CRT_WHEEL)
    return None
