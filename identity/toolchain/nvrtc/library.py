"""The seam to libnvrtc.

It is bound with ctypes because cuda.bindings picks one NVRTC for the life of the process, and we
must be able to choose the library, switch it, and know exactly which file answers.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

from identity import libraries
from identity.errors import ToolchainError

# The nvrtcResults that blame the input: an invalid option, a compile error, a bad name expression.
_INPUT_AT_FAULT = (5, 6, 10)


class Library:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._dll = ctypes.CDLL(path)
            self._dll.nvrtcGetErrorString.restype = c_char_p
        except (OSError, AttributeError) as error:
            raise ToolchainError(f"{path} cannot be loaded as NVRTC: {error}") from error
        major, minor = c_int(), c_int()
        self.call("nvrtcVersion", byref(major), byref(minor))
        self.release = major.value, minor.value

    def call(self, name: str, *arguments: object, allow: Sequence[int] = ()) -> int:
        status: int = getattr(self._dll, name)(*arguments)
        if status and status not in allow:
            raise ToolchainError(f"{name} failed: {self._dll.nvrtcGetErrorString(status).decode()}")
        return status

    def architectures(self) -> tuple[int, ...]:
        count = c_int()
        self.call("nvrtcGetNumSupportedArchs", byref(count))
        values = (c_int * count.value)()
        self.call("nvrtcGetSupportedArchs", values)
        return tuple(sorted(values))

    def files(self) -> dict[str, libraries.Mapped | None]:
        """The files that answer our calls, found by the addresses of their own code."""
        functions = self._dll.nvrtcCompileProgram, self._builtins().getBuiltinHeader
        addresses = [ctypes.cast(function, c_void_p).value or 0 for function in functions]
        main, builtins = libraries.mapped_at(addresses)
        return {"libnvrtc": main, "libnvrtc-builtins": builtins}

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

    @contextlib.contextmanager
    def program(
        self, source: bytes, name: str, headers: Mapping[str, bytes]
    ) -> Iterator["Program"]:
        handle = c_void_p()
        texts, names = _array(list(headers.values())), _array(list(headers))
        self.call(
            "nvrtcCreateProgram",
            byref(handle),
            source,
            os.fsencode(name),
            len(headers),
            texts,
            names,
        )
        try:
            yield Program(self, handle)
        finally:
            self.call("nvrtcDestroyProgram", byref(handle))


class Program:
    def __init__(self, library: Library, handle: c_void_p) -> None:
        self._call = library.call
        self._handle = handle

    def compile(self, options: Sequence[str], names: Sequence[str] = ()) -> bool:
        """Whether it compiled; if not, `log` says why. Other threads run meanwhile."""
        for name in names:
            self._call("nvrtcAddNameExpression", self._handle, name.encode())
        arguments = self._handle, len(options), _array(options)
        return not self._call("nvrtcCompileProgram", *arguments, allow=_INPUT_AT_FAULT)

    def get(self, what: str) -> bytes:
        """One of CUBIN, PTX, LTOIR and ProgramLog."""
        size = c_size_t()
        self._call(f"nvrtcGet{what}Size", self._handle, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            self._call(f"nvrtcGet{what}", self._handle, buffer)
        return buffer.raw

    def log(self) -> str:
        return self.get("ProgramLog").rstrip(b"\0").decode(errors="replace")

    def symbol(self, name: str) -> str:
        lowered = c_char_p()
        self._call("nvrtcGetLoweredName", self._handle, name.encode(), byref(lowered))
        return (lowered.value or b"").decode()


def _array(texts: Sequence[str] | Sequence[bytes]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*map(os.fsencode, texts))
