"""Which shared library a kernel came from.

The driver does not say. But a library registers its kernels by name, so a kernel belongs to the one
library with device code that has that name among its strings. If none or several do, it is unknown.
"""

import mmap
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from identity import libraries
from identity.cache.local.entries import EntryType, slot
from identity.cache.local.store import Store
from identity.files import Stamp, stamp
from identity.libraries import Binary, Mapped

_LIBRARY = re.compile(r"\.so(\.[\d.]+)?$")
# A short name such as "scale" or "_Z3addPf" could belong to any kernel that was compiled at run
# time, so it identifies no library.
_SHORTEST_NAME = 24
# cuBLASLt keeps its nvjet kernels compressed, names included, so a search cannot find them.
_NVJET, _CUBLASLT = "nvjet_", "libcublasLt"


def homes(symbols: Sequence[str], store: Store) -> dict[str, Binary | None]:
    """The library of each kernel. The store remembers both the search and the library's hash."""
    files: dict[tuple[str, Stamp], Mapped] = {}
    for file in libraries.mapped():
        if _LIBRARY.search(file.path) and not file.deleted:
            with suppress(OSError):
                files[file.path, stamp(os.stat(file.path))] = file
    key = slot(EntryType.HASH, "kernels", sorted(files))
    paths: dict[str, str | None] = dict(store.get_value(EntryType.HASH, key) or {})
    if unseen := [symbol for symbol in symbols if symbol not in paths]:
        holders = _search(list(files), unseen)
        paths |= {
            symbol: found[0] if len(found) == 1 else None for symbol, found in holders.items()
        }
        store.put_value(EntryType.HASH, key, paths)
    wanted = {paths[symbol] for symbol in symbols}
    binaries: dict[str | None, Binary | None] = {
        file.path: _binary(file, store) for file in files.values() if file.path in wanted
    }
    return {symbol: binaries.get(paths[symbol]) for symbol in symbols}


def _search(files: Sequence[tuple[str, Stamp]], symbols: Sequence[str]) -> dict[str, list[str]]:
    holders: dict[str, list[str]] = {symbol: [] for symbol in symbols}
    for path, state in files:
        if not (strings := _strings(path, state)):
            continue
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            for symbol, found in holders.items():
                if symbol.startswith(_NVJET):
                    if _name(path) == _CUBLASLT:
                        found.append(path)
                elif (
                    len(symbol) >= _SHORTEST_NAME
                    and data.find(symbol.encode() + b"\0", *strings) >= 0
                ):
                    found.append(path)
    return holders


@cache
def _strings(path: str, _: Stamp) -> tuple[int, int] | None:
    """Where a library's read-only data lies; None if it has no device code."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    with suppress(OSError, ELFError), open(path, "rb") as file:
        elf = ELFFile(file)
        if elf.has_section(".nv_fatbin") and (strings := elf.get_section_by_name(".rodata")):
            return strings["sh_offset"], strings["sh_offset"] + strings["sh_size"]
    return None


def _binary(file: Mapped, store: Store) -> Binary | None:
    sha256 = libraries.content_of(file, store.hashes)
    return Binary(_name(file.path), sha256, path=file.path) if sha256 else None


def _name(path: str) -> str:
    return os.path.basename(path).partition(".")[0]
