"""A cubin's symbols, without what depends on where and when it was compiled.

An assertion puts the path of its source among the global data, which the assembler orders by size,
so the length of a path moves every other variable. Numba puts counters of its process into names.
In such a cubin a variable is known by its name and content, and not by its place. Code reaches
global data only through relocations, which name the variable, so nothing is lost.
"""

import hashlib
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

GLOBALS = (".nv.global", ".nv.global.init")  # the ends of the names of sections of global data
# Numba numbers functions in an ABI tag, and shared arrays in a suffix.
_NUMBA_FUNCTION = re.compile(rb"B\d+v\d+(?=B\d)")
_NUMBA_COUNTER = re.compile(_NUMBA_FUNCTION.pattern + rb"|(?<=_cudapy_smem)_\d+")
_NUMBA_BYTES = re.compile(rb"_\$_bytes_\$_")  # Python's salted hash of the content follows.
# In C++, the path is a string literal like any other, so it is recognised by its form.
_SOURCE_PATH = re.compile(
    rb"(/[^\0\n%]*|[^\0\s%]+)(\.(cuh?|c|cc|cpp|cxx|h|hh|hpp|hxx|inl)|/include/[\w/]+)\0"
)


class Symbol(NamedTuple):
    name: bytes
    section: str
    info: int
    other: int
    value: int
    size: int

    @property
    def is_global_data(self) -> bool:
        return self.size > 0 and self.section.endswith(GLOBALS)


def parse(table: bytes, strings: bytes, sections: Sequence[str]) -> list[Symbol]:
    symbols = []
    for start, info, other, where, value, size in struct.iter_unpack("<IBBHQQ", table):
        name = strings[start : strings.index(0, start)]
        section = sections[where] if where < len(sections) else str(where)
        symbols.append(Symbol(name, section, info, other, value, size))
    return symbols


def are_movable(symbols: Iterable[Symbol]) -> bool:
    """Whether the same code may have its data in other places, or under other names."""
    return any(s.name == b"__assertfail" or _NUMBA_FUNCTION.search(s.name) for s in symbols)


def without_counters(name: str) -> str:
    return _NUMBA_COUNTER.sub(b"", name.encode()).decode()


def by_place(symbols: Sequence[Symbol]) -> list[tuple[Any, ...]]:
    return [(f"{s.section}+{s.value}".encode(), *s[1:]) if _is_static(s) else s for s in symbols]


def by_content(symbols: Sequence[Symbol], data: Mapping[str, bytes]) -> list[tuple[Any, ...]]:
    """`data` is the content of each section of global data."""
    described, statics = [], 0
    for symbol in symbols:
        name, place, content = _NUMBA_COUNTER.sub(b"", symbol.name), symbol[4:], b""
        if symbol.is_global_data:
            content = data[symbol.section][symbol.value : symbol.value + symbol.size]
            place = (0, 0) if _is_path(name, content) else (0, symbol.size)
            content = content[: place[1]]
        if _is_static(symbol):
            name, statics = b"static %d" % statics, statics + 1
        elif _NUMBA_BYTES.match(name):
            name = hashlib.sha256(content).digest()
        section = without_counters(symbol.section)
        described.append((name, section, symbol.info, symbol.other, *place, content))
    return described


def unnamed(section: str, data: bytes, symbols: Iterable[Symbol]) -> bytes:
    """What a section of global data holds besides its variables and the padding between them."""
    rest = bytearray(data)
    for symbol in symbols:
        if symbol.section == section:
            span = slice(symbol.value, symbol.value + symbol.size)
            rest[span] = bytes(len(rest[span]))
    return bytes(rest.replace(b"\0", b""))


def holder(section: str, offset: int, symbols: Sequence[Symbol]) -> tuple[int, int]:
    """The number of the variable at this offset of a section, and the offset within it."""
    for number, symbol in enumerate(symbols):
        if symbol.section == section and 0 <= offset - symbol.value < symbol.size:
            return number, offset - symbol.value
    return 0, offset


def _is_static(symbol: Symbol) -> bool:
    """The name of a static holds a hash that changes with the options."""
    return b"_INTERNAL_" in symbol.name


def _is_path(name: bytes, content: bytes) -> bool:
    if name.startswith(b"$str"):
        return bool(_SOURCE_PATH.fullmatch(content))
    return name.startswith(b"assertFile_")  # This is Triton's name for it.
