"""The toolkit's stub libcuda, which is only for linking, among the files that a process mapped.

It is known by its code, since people copy, link and rename it. The code is read and never run,
because the file may be another user's.
"""

import contextlib
import io
import os
import re
import stat
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from identity.audit.collect.process import Process, path_of_mapping
from identity.libraries import Mapped

# The stub is about 70 KiB and a driver tens of MiB.
_LARGEST = 256 << 10
# All that its cuInit does is to return CUDA_ERROR_STUB_LIBRARY, which is 34.
_LONGEST_FUNCTION = 48
_RETURNS_34 = {
    "EM_X86_64": re.compile(rb"\xb8\x22\0\0\0[\x5d\xc9]?\xc3"),  # mov eax, 34; ret
    "EM_AARCH64": re.compile(rb"\x40\x04\x80\x52(?s:.{4})?\xc0\x03\x5f\xd6"),  # mov w0, 34; ret
}


def mapped_by(process: Process) -> tuple[str, ...]:
    libraries = (file for file in process.mapped if ".so" in os.path.basename(file.path))
    return tuple(file.path for file in libraries if is_stub(_content_if_small(process, file)))


def is_stub(content: bytes) -> bool:
    return b"cuInit\0" in content and _has_the_stubs_code(content)


@lru_cache(maxsize=8)  # PyTorch has a small library that names cuInit, and parsing it is slow.
def _has_the_stubs_code(content: bytes) -> bool:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    with contextlib.suppress(ELFError):
        elf: Any = ELFFile(io.BytesIO(content))
        pattern = _RETURNS_34.get(elf["e_machine"])
        for table in elf.iter_sections("SHT_DYNSYM"):
            for symbol in table.get_symbol_by_name("cuInit") or ():
                if pattern and 0 < (size := symbol["st_size"]) <= _LONGEST_FUNCTION:
                    starts = elf.address_offsets(symbol["st_value"], size)
                    return any(pattern.search(content, start, start + size) for start in starts)
    return False


def _content_if_small(process: Process, file: Mapped) -> bytes:
    for path in _paths(process, file):
        with contextlib.suppress(OSError):
            status = path.stat()
            is_small = stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST
            return path.read_bytes() if is_small else b""
    return b""


def _paths(process: Process, file: Mapped) -> Iterator[Path]:
    """The paths that still lead to a mapped file, though the process may have ended."""
    if not file.deleted:
        yield Path(process.root + file.path)
        with contextlib.suppress(OSError):
            if os.stat(file.path).st_ino == file.inode:
                yield Path(file.path)
    yield Path(path_of_mapping(process.proc, file))
