"""Where the compilers and the toolkit's headers are, and why that place was chosen."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from identity import settings
from identity.errors import ToolchainError

VARIABLES = ("CUDA_TOOLKIT_PATH", "CUDA_HOME", "CUDA_PATH")

# One header from each package that kernels include: the runtime's, the compiler's and CCCL.
_LANDMARKS = ("cuda_fp16.h", "crt/host_defines.h", "cub/cub.cuh")

# NVIDIA has two targets for Arm: sbsa for servers, and aarch64 for Jetson. A toolkit with both is
# taken for a server's that cross-compiles. Any other CPU's target bears its own name.
_TARGETS = {"aarch64": ("sbsa", "aarch64")}


class Found(NamedTuple):
    path: str
    reason: str


def find(
    tool: str,
    override: str,
    files: Sequence[str],
    elsewhere: Callable[[], Found | None],
    package: str,
) -> Found:
    """The `override` variable, else the first toolkit with one of `files`, else `elsewhere`."""
    if path := settings.text(override):
        if not os.path.isfile(path):
            raise ToolchainError(f"{override} is {path!r}, which is not a file; set it to {tool}")
        return Found(os.path.abspath(path), override)
    looked = []
    for prefix, reason in toolkits():
        looked.append(f"{prefix} ({reason})")
        for base in _bases(prefix):
            for file in files:
                if os.path.lexists(path := os.path.join(base, file)):
                    return Found(path, reason)
    if found := elsewhere():
        return found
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


def toolkit_headers(tool: str, release: tuple[int, int]) -> tuple[str, ...]:
    """The include folders that go with a compiler: its own, then others of the same release."""
    home = os.path.dirname(os.path.dirname(os.path.realpath(tool)))
    own = [home]
    if os.path.basename(home).startswith("cuda_"):
        wheels = os.path.dirname(home)
        own += [os.path.join(wheels, name) for name in listed(wheels, "cuda_")]

    def candidates() -> Iterator[str]:
        for prefix in own:
            yield from _include_folders(prefix)
        for prefix, _ in toolkits():
            folders = _include_folders(prefix)
            if release in map(header_release, folders):
                yield from folders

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


def header_release(folder: str) -> tuple[int, int] | None:
    """The CUDA release of the runtime headers in a folder; None if it has none."""
    try:
        with open(f"{folder}/cuda_runtime_api.h", "rb") as file:
            match = re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", file.read(1 << 16))
    except OSError:
        return None
    return (int(match[1]) // 1000, int(match[1]) % 1000 // 10) if match else None
