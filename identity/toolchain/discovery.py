"""Where the compilers and the toolkit's headers are, and why that place was chosen."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from identity import settings
from identity.errors import ToolchainError

VARIABLES = ("CUDA_TOOLKIT_PATH", "CUDA_HOME", "CUDA_PATH")
# This is the first release of nvcc and NVRTC with --frandom-seed. An older one draws some names at
# random, so no two of its compiles need give the same bytes.
REPRODUCIBLE = (12, 9)

# One header from each package that kernels include: the runtime's, the compiler's and CCCL.
_LANDMARKS = ("cuda_fp16.h", "crt/host_defines.h", "cub/cub.cuh")

# NVIDIA has two targets for Arm: sbsa for servers, and aarch64 for Jetson. A toolkit with both is
# taken for a server's that cross-compiles. Any other CPU's target bears its own name.
_TARGETS = {"aarch64": ("sbsa", "aarch64")}


class Found(NamedTuple):
    path: str
    reason: str


Choose = Callable[[Found, Iterator[Found]], Found]


def first_found(first: Found, others: Iterator[Found]) -> Found:
    return first


def find(
    tool: str,
    override: str,
    files: Sequence[str],
    elsewhere: Callable[[], Found | None],
    package: str,
    choose: Choose = first_found,
) -> Found:
    """The `override` variable, else the first toolkit with one of `files`, else `elsewhere`.

    `choose` may prefer one of the later places, which are searched only if it asks for them.
    """
    if path := settings.text(override):
        if not os.path.isfile(path):
            raise ToolchainError(f"{override} is {path!r}, which is not a file; set it to {tool}")
        return Found(os.path.abspath(path), override)

    def candidates() -> Iterator[Found]:
        for prefix, reason in toolkits():
            paths = (os.path.join(base, file) for base in _bases(prefix) for file in files)
            if path := next(filter(os.path.lexists, paths), None):
                yield Found(path, reason)
        if found := elsewhere():
            yield found

    if first := next(others := candidates(), None):
        return choose(first, others)
    looked = (f"{prefix} ({reason})" for prefix, reason in toolkits())
    raise ToolchainError(
        f"{tool} was not found. Looked in: {', '.join([*looked, 'the system search path'])}. "
        f"Install {package}, or set CUDA_HOME or {override}"
    )


def toolkits() -> Iterator[Found]:
    """Folders that may hold bin, lib and include, best first.

    These few are listed here because importing cuda.pathfinder takes longer than a cache hit.
    """
    for variable in VARIABLES:
        if path := settings.text(variable):
            yield Found(os.path.abspath(path), variable)
    for folder in filter(os.path.isdir, (os.path.join(site, "nvidia") for site in sys.path)):
        # CUDA 13 wheels share nvidia/cu13; those of CUDA 12 each have a folder.
        shared, separate = listed(folder, "cu1")[::-1], listed(folder, "cuda_")
        twelve = shared and separate and any(listed(s, "cuda_bindings-12.") for s in sys.path)
        for name in separate + shared if twelve else shared + separate:
            yield Found(os.path.abspath(os.path.join(folder, name)), "pip wheel")
    if conda := settings.text("CONDA_PREFIX"):
        yield Found(conda, "CONDA_PREFIX")
    for path in filter(os.path.isdir, ("/usr/local/cuda", "/opt/cuda")):
        yield Found(path, "usual folder")


def listed(folder: str, prefix: str) -> list[str]:
    """The names in a folder that begin so. `glob` would add a tenth to a first cache hit."""
    try:
        return sorted([name for name in os.listdir(folder or ".") if name.startswith(prefix)])
    except OSError:
        return []


def wheels_beside(path: str) -> dict[str, str]:
    """The version of each of NVIDIA's wheels, if one of them installed this path."""
    site = path.rpartition("/nvidia/")[0]
    names = [name.removesuffix(".dist-info") for name in listed(site, "nvidia_")] if site else []
    return dict(name.split("-")[:2] for name in names if "-" in name)


def own_headers(tool: str) -> list[str]:
    """The include folders that may have been installed with a compiler."""
    home = os.path.dirname(os.path.dirname(os.path.realpath(tool)))
    prefixes = [home]
    if os.path.basename(home).startswith("cuda_"):
        wheels = os.path.dirname(home)
        prefixes += [os.path.join(wheels, name) for name in listed(wheels, "cuda_")]
    return [folder for prefix in prefixes for folder in _include_folders(prefix)]


def toolkit_headers(tool: str, release: tuple[int, int]) -> tuple[str, ...]:
    """The include folders that go with a compiler: its own, then others of the same release.

    pip lets a compiler's own be of another release, and then they come last.
    """
    own = own_headers(tool)
    own_match = header_release(*own) in (release, None)

    def candidates() -> Iterator[str]:
        if own_match:
            yield from own
        for prefix, _ in toolkits():
            if header_release(*(folders := _include_folders(prefix))) == release:
                yield from folders
        yield from own

    chosen = (
        next((path for path in candidates() if os.path.isfile(f"{path}/{landmark}")), None)
        for landmark in _LANDMARKS
    )
    return tuple(dict.fromkeys(filter(None, chosen)))


def _bases(prefix: str) -> Iterator[str]:
    """A toolkit's folder, and then the one below its `targets` that is for this CPU, if any."""
    yield prefix
    machine = os.uname().machine
    for name in _TARGETS.get(machine, (machine,)):
        if os.path.isdir(target := os.path.join(prefix, "targets", f"{name}-linux")):
            yield target
            return


def _include_folders(prefix: str) -> list[str]:
    return [f"{base}/{folder}" for base in _bases(prefix) for folder in ("include", "include/cccl")]


def header_release(*folders: str) -> tuple[int, int] | None:
    """The CUDA release of the first runtime headers in these folders; None if they have none."""
    for folder in folders:
        with suppress(OSError), open(f"{folder}/cuda_runtime_api.h", "rb") as file:
            if match := re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", file.read(1 << 16)):
                return int(match[1]) // 1000, int(match[1]) % 1000 // 10
    return None
