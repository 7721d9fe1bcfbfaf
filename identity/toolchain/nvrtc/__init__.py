"""NVRTC: CUDA C++ to cubin, PTX or LTO-IR. A hit imports only this module and `library`."""

import os
import re

from identity import forks, settings
from identity.artifacts import Kind
from identity.errors import ToolchainError
from identity.files import FileHashes
from identity.headers.manifest import Reader
from identity.lazy import cached_property
from identity.libraries import Binary
from identity.toolchain import confinement, discovery
from identity.toolchain.job import Analysis, Compiler, Job, Output
from identity.toolchain.nvrtc.library import Library

_OVERRIDE = "IDENTITY_NVRTC"
VARIABLES = (
    # These are not documented, but each changes the output.
    *("NV_NVVM_VERSION", "FINALIZER_USE_LEGACY_ELF_BUILDER", "LLVM_OVERRIDE_PRODUCER"),
    *("NVRTC_DISABLE_PCH", "NVRTC_PCH_HEAP_SIZE"),
)
_OLDEST = (12, 0)

_choice = settings.reader(_OVERRIDE, *discovery.VARIABLES, *VARIABLES)
_opened: dict[tuple[object, ...], "Nvrtc"] = {}


def open_toolchain(hashes: FileHashes) -> "Nvrtc":
    if (choice := _choice()) not in _opened:
        files = [f"{lib}/libnvrtc.so.{n}" for lib in ("lib", "lib64") for n in range(19, 10, -1)]
        package = "the cu13 or cu12 extra of kernel-identity"
        found = discovery.find("libnvrtc", _OVERRIDE, files, _on_system, package)
        _opened[choice] = Nvrtc(found, hashes)
    return _opened[choice]


def _on_system() -> discovery.Found | None:
    with forks.delayed():
        from cuda import pathfinder

    try:
        loaded = pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except pathfinder.DynamicLibNotFoundError:
        return None
    return discovery.Found(loaded.abs_path, loaded.found_via)


class Nvrtc:
    name = "nvrtc"
    has_other_paths = False
    kinds = (Kind.CUBIN, Kind.PTX, Kind.LTOIR)

    def __init__(self, found: discovery.Found, hashes: FileHashes) -> None:
        self.library = Library(found.path, confinement.variables(VARIABLES), hashes)
        if self.library.release < _OLDEST:
            raise ToolchainError(
                "{} (from {}) is NVRTC {}.{}, but {}.{} or later is needed; set {} to one".format(
                    *found, *self.library.release, *_OLDEST, _OVERRIDE
                )
            )
        self._found = found
        self._architectures = self.library.architectures()

    @cached_property
    def compiler(self) -> Compiler:
        library, version = self.library, _version(self._found.path, self.library.release)
        parts = tuple(
            Binary(name, library.hashes[name], version, file and file.path)
            for name, file in library.files.items()
        )
        return Compiler(self.name, parts, library.environment, version, self._found.reason)

    @cached_property
    def include_dirs(self) -> tuple[str, ...]:
        return discovery.toolkit_headers(self.library.path, self.library.release)

    def architectures(self) -> tuple[int, ...]:
        return self._architectures

    def analyse(self, job: Job, reader: Reader) -> Analysis:
        with forks.delayed():
            from identity.toolchain.nvrtc import analysis
        return analysis.analyse(self.library, job, reader, len(self.include_dirs))

    def compile(self, job: Job) -> Output:
        with forks.delayed():
            from identity.toolchain.nvrtc import compiling
        return compiling.compile(self.library, job)


def _version(path: str, release: tuple[int, int]) -> str:
    """With the patch number, which NVRTC does not report, where a file or wheel name has it."""
    real = os.path.realpath(path)
    wheels = [v for name, v in discovery.wheels_beside(real).items() if "nvrtc" in name]
    short = "{}.{}".format(*release)
    match = re.search(re.escape(short) + r"\.\d+", " ".join([os.path.basename(real), *wheels]))
    return match[0] if match else short
