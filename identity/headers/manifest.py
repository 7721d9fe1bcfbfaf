"""The header manifest, and the observations of the file system that make or confirm one.

A manifest holds no location. It names each path by a *rooted name*, "2:cub/cub.cuh": the position
of a search folder in the compile's `roots`, and the path below it as the compiler spells it, with
any ".." left for the OS to resolve. So a checkout that has moved still matches.
"""

import hashlib
import os
import stat
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from identity.files import Stamp, is_settled, stamp
from identity.records import added, record

MAX_HEADER_BYTES = 64 << 20
# The working directory is no root unless the source is in it. This name follows it anywhere.
WORKING_FOLDER = "0:/proc/self/cwd/"


@record("identity.manifest")
class Manifest:
    files: Mapping[str, str]  # rooted name -> SHA-256 of what is there
    absent: tuple[str, ...]  # rooted names whose appearance would change the compile
    aliases: Mapping[str, str]  # rooted name -> the first name of the same file, for #pragma once
    # A name that is not ASCII stands for another file in another encoding. None stands for UTF-8.
    encoding: str | None = added(default=None)


def rooted(root: int, path: str) -> str:
    return f"{root}:{path}"


def locate(name: str, roots: Sequence[str]) -> str:
    """The path that a rooted name stands for. An absolute path ignores its root."""
    root, _, path = name.partition(":")
    if name.startswith(WORKING_FOLDER):
        return name.removeprefix(WORKING_FOLDER)
    return _join(roots[int(root)], path)


def _join(folder: str, path: str) -> str:
    """This is os.path.join at a fifth of its cost, which adds up over a thousand headers."""
    if not folder or path.startswith("/"):
        return path
    return folder + path if folder.endswith("/") else f"{folder}/{path}"


class Unreadable(Exception):
    """A path holds something that cannot be vouched for, such as a FIFO or a forbidden file."""


class Seen(NamedTuple):
    """A regular file, as it was when it was read."""

    data: bytes
    sha256: str
    stamp: Stamp
    settled: bool

    @property
    def inode(self) -> tuple[int, int]:
        return self.stamp[0], self.stamp[1]


class Reader:
    """Looks at each path once, and keeps what it saw. Every look becomes part of the manifest."""

    def __init__(self, roots: Sequence[str], directory: str = "") -> None:
        """Relative paths start from `directory`, or else from the working directory."""
        self.roots, self.directory = roots, directory
        self.seen: dict[str, Seen | None] = {}

    def path(self, name: str) -> str:
        return _join(self.directory, locate(name, self.roots))

    def read(self, name: str) -> Seen | None:
        """The file at a rooted name; None if there is nothing, or a folder. Raises Unreadable."""
        if name not in self.seen:
            self.seen[name] = read_file(self.path(name))
        return self.seen[name]

    def manifest(self) -> Manifest:
        found = {name: seen for name, seen in sorted(self.seen.items()) if seen}
        first: dict[tuple[int, int], str] = {}
        encoding = sys.getfilesystemencoding()
        return Manifest(
            files={name: seen.sha256 for name, seen in found.items()},
            absent=tuple(sorted(self.seen.keys() - found.keys())),
            aliases={
                name: first[seen.inode]
                for name, seen in found.items()
                if first.setdefault(seen.inode, name) != name
            },
            encoding=None if encoding == "utf-8" or all(map(str.isascii, self.seen)) else encoding,
        )

    def confirms(self, manifest: Manifest) -> bool:
        """Whether the file system is as `manifest` says."""
        try:
            for name, sha256 in manifest.files.items():
                if not (seen := self.read(name)) or seen.sha256 != sha256:
                    return False
            if any(self.read(name) for name in manifest.absent):
                return False
        except Unreadable:
            return False
        return self.manifest() == manifest


def read_file(path: str) -> Seen | None:
    now = time.time_ns()
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            status = os.fstat(descriptor)
            if stat.S_ISDIR(status.st_mode):
                return None
            if not stat.S_ISREG(status.st_mode):
                raise Unreadable(f"{path} is not a regular file")
            if status.st_size > MAX_HEADER_BYTES:
                raise Unreadable(f"{path} is larger than {MAX_HEADER_BYTES >> 20} MiB")
            data = os.read(descriptor, status.st_size + 1)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Unreadable(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeEncodeError as error:
        raise Unreadable(f"{path} is no name of a file in this locale") from error
    # The file is being written, or is generated on each read, as in /proc.
    if len(data) != status.st_size:
        raise Unreadable(f"{path} changed while it was read")
    return Seen(data, hashlib.sha256(data).hexdigest(), stamp(status), is_settled(status, now))
