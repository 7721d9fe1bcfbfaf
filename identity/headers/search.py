"""Where a compiler looks for a header. Every look goes through the reader, into the manifest."""

import enum
import os
import posixpath
from collections.abc import Hashable, Mapping, Sequence, Set
from functools import cache
from typing import NamedTuple, Protocol

from identity.headers.manifest import WORKING_FOLDER, Reader, locate, rooted
from identity.headers.refusal import Refusal

# This stands in for a root, for in-memory headers, which GCC reads from a private folder.
MEMORY = "memory:"

# CCCL is known by its content: CuPy ships a copy, and a toolkit's folder can hold other libraries.
# By the first step of a header's name, a file that only that library has.
_LANDMARKS = {
    "cub": "cub/version.cuh",
    "cuda": "cuda/std/version",
    "nv": "nv/detail/__target_macros",
    "thrust": "thrust/version.h",
}


class Owner(enum.IntEnum):
    USER = 0
    SYSTEM = 1  # in a folder that the compiler searches unasked, where any library may be installed
    # CCCL, glibc's assert.h and the compiler's own macros only print their paths, and never compute
    # with them. A printed path is found in the output.
    TOOLKIT = 2


class Header(NamedTuple):
    path: str  # as a finding shows it
    data: bytes
    file: Hashable  # the same for every name of one file
    folder: str  # the rooted name, with its final slash, that a quoted include starts from
    successor: int | None = None  # the place on the search path at which #include_next goes on
    owner: Owner = Owner.USER


class Search(Protocol):
    def find(self, name: str, includer: Header, *, quoted: bool, onward: bool) -> Header | None:
        """What `#include`, or with `onward` `#include_next`, finds. Raises Unreadable, Refusal."""

    def forced(self, name: str) -> Header | None:
        """What `--pre-include` finds."""

    def implicit(self) -> Header | None:
        """The header that is read before any other, without being asked for."""

    def skips(self, header: Header, once: Set[Hashable]) -> bool | None:
        """Whether `#pragma once` keeps this header out; None if it cannot tell.

        `once` holds each file that has had that pragma, and its content.
        """


def _on_disk(
    reader: Reader, folder: str, name: str, successor: int | None, owner: Owner
) -> Header | None:
    if not (seen := reader.read(full := folder + name)):
        return None
    landmark = _LANDMARKS.get(name.partition("/")[0])
    if (landmark and reader.read(folder + landmark)) or (
        name == "assert.h" and b"GNU C Library" in seen.data
    ):
        owner = Owner.TOOLKIT
    beside = full[: max(full.rfind("/"), full.index(":")) + 1]
    return Header(locate(full, reader.roots), seen.data, seen.inode, beside, successor, owner)


class NvrtcSearch:
    """In-memory headers by their exact name, then beside the includer, then the include path."""

    def __init__(
        self,
        reader: Reader,
        program: str,
        memory: Mapping[str, bytes],
        *,
        first_toolkit_root: int,
        beside: bool,
    ) -> None:
        self._reader, self._program, self._memory = reader, program, memory
        self._first_toolkit_root, self._beside = first_toolkit_root, beside
        self._contents: dict[Hashable, bytes] = {}

    def find(self, name: str, includer: Header, *, quoted: bool, onward: bool) -> Header | None:
        if onward and includer.successor is not None:
            return self._search(name, None, includer.successor)
        return self._search(name, includer if quoted and self._beside else None, 1)

    def forced(self, name: str) -> Header | None:
        return self._search(name, Header("", b"", None, WORKING_FOLDER), 1)

    def implicit(self) -> None:
        """NVRTC's is part of NVRTC, and its macros are among the predefined ones."""

    def skips(self, header: Header, once: Set[Hashable]) -> bool:
        return header.file in once

    def _search(self, name: str, beside: Header | None, first: int) -> Header | None:
        if name == self._program:
            raise Refusal("the source includes itself")
        if name in self._memory:
            return self._unambiguous(self._in_memory(name))
        places = [(rooted(root, ""), root + 1) for root in range(first, len(self._reader.roots))]
        if beside:
            places.insert(0, (beside.folder, 1))
        if os.path.isabs(name):
            places = [(rooted(0, ""), 1)]
        suffixes = ("",) if "." in posixpath.basename(name) else ("", ".stdh")
        for folder, successor in places:
            owner = Owner.SYSTEM if successor > self._first_toolkit_root else Owner.USER
            if beside and successor == 1:
                owner = beside.owner
            for suffix in suffixes:
                if header := _on_disk(self._reader, folder, name + suffix, successor, owner):
                    return self._unambiguous(header)
        return None

    def _in_memory(self, name: str) -> Header:
        """NVRTC takes such a header for the file of that name, when it decides what to skip."""
        place = rooted(0, name) if os.path.isabs(name) else WORKING_FOLDER + name
        twin = self._reader.read(place)
        file = twin.inode if twin else posixpath.normpath(name)
        return Header(name, self._memory[name], file, place[: place.rfind("/") + 1])

    def _unambiguous(self, header: Header) -> Header:
        if self._contents.setdefault(header.file, header.data) != header.data:
            raise Refusal(f"{header.path} is included both from memory and, different, from disk")
        return header


class GccSearch:
    """Beside the includer, then along `path`: rooted folders, of which `<>` skips `quote_only`.

    GCC drops a folder that repeats another, which depends on where folders are. So each name is
    also looked up in the `dropped` folders and, if a user's folder has it, in the system's: the
    manifest's aliases then tell a repeated folder from an equal copy.
    """

    def __init__(
        self,
        reader: Reader,
        memory: Mapping[str, bytes],
        path: Sequence[str],
        *,
        quote_only: int,
        system: frozenset[str],
        dropped: Sequence[str],
    ) -> None:
        self._reader, self._path, self._quote_only = reader, path, quote_only
        self._memory = {posixpath.normpath(name): data for name, data in memory.items()}
        self._system, self._dropped = system, dropped
        self._on_path = cache(self._look_on_path)  # Most headers are asked for many times.

    def find(self, name: str, includer: Header, *, quoted: bool, onward: bool) -> Header | None:
        if onward and includer.successor is not None:
            # If one folder repeats another, the search goes on elsewhere, so we look in them all.
            for folder in self._path:
                self._open(folder, name, None)
            return self._search(name, None, includer.successor)
        return (
            self._search(name, includer, 0)
            if quoted
            else self._search(name, None, self._quote_only)
        )

    def forced(self, name: str) -> Header | None:
        return self._search(name, Header("", b"", None, WORKING_FOLDER), 0)

    def implicit(self) -> Header | None:
        return self._search("stdc-predef.h", None, self._quote_only)

    def skips(self, header: Header, once: Set[Hashable]) -> bool | None:
        if header.file in once:
            return True
        # GCC skips an equal copy or not by its mtime, so we cannot tell.
        return None if header.data in once else False

    def _search(self, name: str, beside: Header | None, first: int) -> Header | None:
        if os.path.isabs(name):
            return self._open(rooted(0, ""), name, None)
        if beside and (header := self._open(beside.folder, name, 0, beside.owner)):
            return header
        return self._on_path(name, first)

    def _look_on_path(self, name: str, first: int) -> Header | None:
        for folder in self._dropped:
            self._open(folder, name, None)
        for place, folder in enumerate(self._path[first:], start=first):
            owner = Owner.SYSTEM if folder in self._system else Owner.USER
            if header := self._open(folder, name, place + 1, owner):
                for other in () if folder in self._system else self._system:
                    self._open(other, name, None)
                return header
        return None

    def _open(
        self, folder: str, name: str, successor: int | None, owner: Owner = Owner.USER
    ) -> Header | None:
        if not folder.startswith(MEMORY):
            return _on_disk(self._reader, folder, name, successor, owner)
        path = posixpath.normpath(folder.removeprefix(MEMORY) + name)
        if path.startswith("../../"):
            raise Refusal(f"{name} is looked for above the folder of text given in memory")
        if path not in self._memory:
            return None
        folder = MEMORY + path[: path.rfind("/") + 1]
        return Header(path, self._memory[path], path, folder, successor)


class ClangSearch(GccSearch):
    """Clang searches as GCC does, but reads no header unasked, and knows a file by its inode."""

    def implicit(self) -> None:
        return None

    def skips(self, header: Header, once: Set[Hashable]) -> bool:
        return header.file in once
