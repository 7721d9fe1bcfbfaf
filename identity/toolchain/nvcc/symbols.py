"""Making symbols of an object local, as `objcopy --localize-symbol` does. No I/O.

nvcc gives an anonymous namespace a name, and so makes what is in it global. objcopy would leave the
COMDAT groups, of which a linker keeps only one for each name. pyelftools cannot write.
"""

import struct
from array import array
from typing import NamedTuple

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_SYMTAB, _RELA, _GROUP, _SYMTAB_SHNDX, _LLVM_ADDRSIG = 2, 4, 17, 18, 0x6FFF4C03
_TYPE_BITS = 0xF  # The other half of a symbol's info is its binding, which is 0 for a local one.


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def localised(data: bytes, mark: bytes) -> bytes:
    """The object, with every symbol that it defines and that has `mark` in its name made local."""
    if not data.startswith(_MAGIC) or mark not in data:
        return data
    (table,), (count,) = struct.unpack_from("<Q", data, 40), struct.unpack_from("<H", data, 60)
    # With too many sections for the header, their number is the size of the first.
    count = count or _Section(*_SECTION.unpack_from(data, table)).size
    places = range(table, table + count * _SECTION.size, _SECTION.size)
    sections = [_Section(*_SECTION.unpack_from(data, place)) for place in places]
    symtab = next(section for section in sections if section.type == _SYMTAB)
    symbols = list(_SYMBOL.iter_unpack(data[symtab.offset : symtab.offset + symtab.size]))

    def is_marked(number: int) -> bool:
        start = sections[symtab.link].offset + symbols[number][0]
        return mark in data[start : data.index(b"\0", start)]

    chosen = {n for n in range(symtab.info, len(symbols)) if symbols[n][3] and is_marked(n)}
    if not chosen:
        return data
    # Local symbols must come first, so whatever refers to a symbol by its number changes too.
    order = sorted(range(len(symbols)), key=lambda n: n >= symtab.info and n not in chosen)
    renumbered = {old: new for new, old in enumerate(order)}
    result = bytearray(data)
    for new, old in enumerate(order):
        name, info, *rest = symbols[old]
        info &= _TYPE_BITS if old in chosen else 0xFF
        _SYMBOL.pack_into(result, symtab.offset + new * _SYMBOL.size, name, info, *rest)
    for place, section in zip(places, sections, strict=True):
        content = memoryview(result)[section.offset : section.offset + section.size]
        if section.type == _SYMTAB:
            section = section._replace(info=section.info + len(chosen))
        elif section.type == _RELA:
            numbers = content.cast("I")[3::6]
            numbers[:] = array("I", map(renumbered.__getitem__, numbers))
        elif section.type == _SYMTAB_SHNDX:
            numbers = content.cast("I")
            numbers[:] = array("I", map(numbers.__getitem__, order))
        elif section.type == _GROUP:
            if is_marked(section.info):
                content[:4] = bytes(4)  # This clears the COMDAT flag.
            section = section._replace(info=renumbered[section.info])
        elif section.type == _LLVM_ADDRSIG:
            section = section._replace(link=0)  # A linker then knows to ignore its numbers.
        _SECTION.pack_into(result, place, *section)
    return bytes(result)
