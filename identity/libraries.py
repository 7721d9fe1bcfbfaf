"""The identity of a shared library or program, and of what a process really has mapped."""

import io
import os
from collections.abc import Iterable
from typing import NamedTuple

from identity.files import FileHashes
from identity.records import incidental, label, or_unknown, record

_DELETED = " (deleted)"


@record("identity.binary")
class Binary:
    """Only the content counts: patch releases share a version number, yet give different bytes."""

    name: str = label()
    sha256: str | None = or_unknown()
    version: str | None = incidental(default=None)
    path: str | None = incidental(default=None)


class Mapped(NamedTuple):
    path: str
    inode: int
    deleted: bool  # removed, or replaced by another file, since it was mapped
    spans: list[range]
    is_code: bool = False  # whether some of it may be run


def mapped(pid: int | str = "self") -> list[Mapped]:
    """The files in a process's address space. Raises OSError if it is gone or not ours to see.

    psutil's list is not enough: it has no inodes, drops the mark of a replaced file, and reads
    smaps, which walks the page tables of a training process for seconds.
    """
    files: dict[tuple[str, str], Mapped] = {}
    # The program may have mocked `open`.
    with io.FileIO(f"/proc/{pid}/maps") as maps:
        for line in os.fsdecode(maps.readall()).split("\n"):
            fields = line.split(maxsplit=5)
            if len(fields) == 6 and fields[5].startswith("/"):
                span, permissions, _, _, inode, path = fields
                if (path, inode) not in files:
                    files[path, inode] = Mapped(
                        path.removesuffix(_DELETED), int(inode), path.endswith(_DELETED), []
                    )
                if "x" in permissions:
                    files[path, inode] = files[path, inode]._replace(is_code=True)
                start, end = span.split("-")
                files[path, inode].spans.append(range(int(start, 16), int(end, 16)))
    return list(files.values())


def content_of(file: Mapped, hashes: FileHashes) -> str | None:
    """The hash of a file that this process has mapped; None if its path no longer leads to it."""
    try:
        sha256 = hashes.sha256(file.path)
        return None if file.deleted or os.stat(file.path).st_ino != file.inode else sha256
    except OSError:
        return None


def mapped_at(addresses: Iterable[int]) -> list[Mapped | None]:
    """The file that holds each of these addresses of this process."""
    spans = [(span, file) for file in mapped() for span in file.spans]
    return [next((file for span, file in spans if at in span), None) for at in addresses]
