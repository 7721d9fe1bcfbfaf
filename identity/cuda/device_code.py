"""Whether a shared library or a program holds device code, going by its content.

Each process of a job asks this of every file that it maps. pyelftools would take 40 ms to import
and some milliseconds for each file, so the section table is read here.
"""

import contextlib
import hashlib
import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from identity.libraries import Mapped

_ELF64 = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<40xQ12xHH")  # where the section table is, its length, and that of names
_SECTION = struct.Struct("<IIQQQQ24x")
_NOTE, _NO_BITS, _LOADED = 7, 8, 2

# nvcc and Clang put device code into these sections.
_FATBIN_SECTIONS = {b".nv_fatbin", b"__nv_relfatbin"}
# Code that keeps it in a plain array has to give it to the driver itself.
_LOADS_CODE = re.compile(rb"cu(da)?(Module|Library)Load|cuGetProcAddress|cudaRegisterFatBinary")
_FATBIN = b"\x50\xed\x55\xba\x01\x00\x10\x00"
_IMAGES = (_FATBIN, _ELF64 + b"\x01\x33", _ELF64 + b"\x01\x41", b"\n.target sm_")
_LARGEST_IN_MEMORY = 1 << 28


class _Section(NamedTuple):
    name: bytes
    is_loaded: bool
    address: int
    size: int
    start: int
    end: int


def is_in_file(path: str) -> bool:
    """Raises OSError if the file cannot be read."""
    with _opened(path) as (data, sections):
        if any(section.name in _FATBIN_SECTIONS for section in sections):
            return True
        imports = (data[s.start : s.end] for s in sections if s.name == b".dynstr")
        if sections and not any(map(_LOADS_CODE.search, imports)):
            return False
        return data[: len(_ELF64)] == _ELF64 and any(data.find(image) > 0 for image in _IMAGES)


def is_in_memory(file: Mapped, proc: str) -> bool:
    """For a file that was deleted. False if the memory of the process is closed to us."""
    with contextlib.suppress(OSError), Path(proc, "mem").open("rb", buffering=0) as memory:
        for span in file.spans:
            memory.seek(span.start)
            if _FATBIN in memory.read(min(len(span), _LARGEST_IN_MEMORY)):
                return True
    return False


def loaded_digest(path: str) -> str | None:
    """The digest of all that can be run or read of a file. Raises OSError."""
    sha256 = hashlib.sha256()
    with _opened(path) as (data, sections), memoryview(data) as view:
        for section in sections:
            if section.is_loaded:
                sha256.update(b"%b %d %d\0" % (section.name, section.address, section.size))
                sha256.update(view[section.start : section.end])
    return sha256.hexdigest() if sections else None


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[mmap.mmap, list[_Section]]]:
    with Path(path).open("rb") as file:
        try:
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        except ValueError:
            raise OSError(f"{path} is empty") from None
    with data:
        yield data, _sections(data)


def _sections(data: mmap.mmap) -> list[_Section]:
    """There are none if it is no 64-bit ELF file, or if its table is missing or damaged."""
    if data[: len(_ELF64)] != _ELF64:
        return []
    try:
        table, count, of_names = _HEADER.unpack_from(data)
        rows = list(_SECTION.iter_unpack(data[table : table + count * _SECTION.size]))
        names = data[rows[of_names][4] : rows[of_names][4] + rows[of_names][5]]
    except (struct.error, IndexError):
        return []
    return [
        _Section(
            name=names[name : names.find(0, name)],
            # A note holds the build id, which differs whenever the symbols do.
            is_loaded=bool(flags & _LOADED) and kind != _NOTE,
            address=address,
            size=size,
            start=start,
            end=start if kind == _NO_BITS else start + size,
        )
        for name, kind, flags, address, start, size in rows
    ]
