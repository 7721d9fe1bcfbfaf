"""libnvrtc, as this process has loaded it: its release, its targets and its files.

It is bound with ctypes because cuda.bindings picks one NVRTC for the life of the process, and we
must be able to choose the library, switch it, and know exactly which file answers.
"""

import contextlib
import ctypes
import os
from collections.abc import Mapping
from ctypes import byref, c_char_p, c_int, c_void_p

from identity import libraries
from identity.errors import ToolchainError
from identity.files import FileHashes
from identity.lazy import cached_property
from identity.toolchain import discovery


class Library:
    def __init__(self, path: str, environment: Mapping[str, str], hashes: FileHashes) -> None:
        """`environment` holds the variables that it is to compile under."""
        self.path, self.environment, self._known = path, environment, hashes
        try:
            self.dll = ctypes.CDLL(path)
            self.dll.nvrtcGetErrorString.restype = c_char_p
        except (OSError, AttributeError) as error:
            raise ToolchainError(f"{path} cannot be loaded as NVRTC: {error}") from error
        major, minor = c_int(), c_int()
        self.check(self.dll.nvrtcVersion(byref(major), byref(minor)))
        self.release = major.value, minor.value

    @property
    def is_reproducible(self) -> bool:
        """An older one, as PyTorch's builds for CUDA 12.6 and 12.8 have, compiles uncached."""
        return self.release >= discovery.REPRODUCIBLE

    def check(self, status: int) -> None:
        if status:
            raise ToolchainError(f"NVRTC failed: {self.dll.nvrtcGetErrorString(status).decode()}")

    def architectures(self) -> tuple[int, ...]:
        count = c_int()
        self.check(self.dll.nvrtcGetNumSupportedArchs(byref(count)))
        values = (c_int * count.value)()
        self.check(self.dll.nvrtcGetSupportedArchs(values))
        return tuple(sorted(values))

    @cached_property
    def files(self) -> dict[str, libraries.Mapped | None]:
        """The files that answer our calls, found by the addresses of their own code."""
        functions = self.dll.nvrtcCompileProgram, self._builtins().getBuiltinHeader
        addresses = [ctypes.cast(function, c_void_p).value or 0 for function in functions]
        main, builtins = libraries.mapped_at(addresses)
        return {"libnvrtc": main, "libnvrtc-builtins": builtins}

    @cached_property
    def hashes(self) -> dict[str, str | None]:
        return {
            name: libraries.content_of(file, self._known) if file else None
            for name, file in self.files.items()
        }

    def paths(self) -> list[str]:
        """What another process loads, in this order, to have the same NVRTC."""
        return [file.path if file else "" for file in reversed(self.files.values())]

    def is_unchanged(self) -> bool:
        """Whether those paths still lead to the same bytes."""
        try:
            return [*reversed(self.hashes.values())] == [*map(self._known.sha256, self.paths())]
        except OSError:
            return False

    def _builtins(self) -> ctypes.CDLL:
        # NVRTC asks the loader for this name when it compiles, and the loader answers with a
        # library that is already loaded before it searches. Loading it now settles the answer.
        flavour = ".alt" if ".alt." in os.path.basename(self.path) else ""
        name = "libnvrtc-builtins{}.so.{}.{}".format(flavour, *self.release)
        beside = os.path.join(os.path.dirname(os.path.realpath(self.path)), name)
        for path, mode in ((name, os.RTLD_NOLOAD), (beside, 0), (name, 0)):
            with contextlib.suppress(OSError):
                return ctypes.CDLL(path, mode)
        raise ToolchainError(f"{name} is missing; it belongs beside {self.path}")
