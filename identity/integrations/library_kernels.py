"""Which shared library a kernel came from.

The driver does not say. But a library registers its kernels by name, so a kernel belongs to the one
library with device code that has that name among its strings. If none or several do, it is unknown.
A kernel that cuDNN or PyTorch compiles at run time belongs to the library that holds its source.
"""

import mmap
import os
import re
from collections.abc import Mapping, Sequence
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
_CUDNN, _CUDNN_SOURCES = ("cudnn_generated_", "_ZN5cudnn"), "libcudnn_engines_runtime_compiled"
_TORCH = "libtorch_cuda"
# PyTorch's jiterator names a kernel after its function, which is named after the operator.
_JITERATOR = re.compile(
    r"(?P<reduction>reduction_)?"
    r"(?P<function>(calc_)?(?P<operator>\w+?)(_kernel|_impl|_forward)?)"
    r"(_vectorized\d+)?_kernel"
)
_REVISION = 2  # of the search, whose results the store remembers


def homes(symbols: Sequence[str], store: Store) -> dict[str, Binary | None]:
    """The library of each kernel. The store remembers both the search and the library's hash."""
    files: dict[tuple[str, Stamp], Mapped] = {}
    for file in libraries.mapped():
        if _LIBRARY.search(file.path) and not file.deleted:
            with suppress(OSError):
                files[file.path, stamp(os.stat(file.path))] = file
    key = slot(EntryType.HASH, "kernels", _REVISION, sorted(files))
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
        if not (sections := _sections(path, state)):
            continue
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            for symbol, found in holders.items():
                if symbol.startswith(_NVJET):
                    if _name(path) == _CUBLASLT:
                        found.append(path)
                elif (
                    len(symbol) >= _SHORTEST_NAME
                    and data.find(symbol.encode() + b"\0", *sections[".rodata"]) >= 0
                ) or (_name(path) == _TORCH and _is_jiterated(symbol, data, sections)):
                    found.append(path)
    for symbol, found in holders.items():
        if not found and symbol.startswith(_CUDNN):
            found += [path for path, _ in files if _name(path) == _CUDNN_SOURCES]
    return holders


def _is_jiterated(symbol: str, data: mmap.mmap, sections: Mapping[str, tuple[int, int]]) -> bool:
    """Whether PyTorch compiles a kernel of this name for one of its own operators."""
    if not (match := _JITERATOR.fullmatch(symbol)) or ".strtab" not in sections:
        return False
    function, operator = match["function"], match["operator"]
    # A user's kernel may well be called "mul_kernel", so for such a name the source must be there.
    plain = function == operator and not match["reduction"]
    if plain and data.find(f"T {function}(".encode(), *sections[".rodata"]) < 0:
        return False
    # The C++ compiler breaks up short strings, but the constant with the name keeps its symbol.
    constant = f"{operator}_name"
    return data.find(f"{len(constant)}{constant}E".encode(), *sections[".strtab"]) >= 0


@cache
def _sections(path: str, _: Stamp) -> dict[str, tuple[int, int]] | None:
    """Where a library's read-only data and symbols' names lie; None if it has no device code."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    with suppress(OSError, ELFError), open(path, "rb") as file:
        elf = ELFFile(file)
        if elf.has_section(".nv_fatbin") and elf.has_section(".rodata"):
            found = filter(None, map(elf.get_section_by_name, (".rodata", ".strtab")))
            return {s.name: (s["sh_offset"], s["sh_offset"] + s["sh_size"]) for s in found}
    return None


def _binary(file: Mapped, store: Store) -> Binary | None:
    sha256 = libraries.content_of(file, store.hashes)
    return Binary(_name(file.path), sha256, path=file.path) if sha256 else None


def _name(path: str) -> str:
    return os.path.basename(path).partition(".")[0]
