"""What differs between two cubins: which sections, which kernels, and whether only debug data.

Adding debug sections renumbers every symbol, so sections are compared with names for numbers.
"""

import io
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from identity.audit.comparison.changes import Change, count, some
from identity.errors import InputError
from identity.records import record

MAGIC = b"\x7fELF"

_TARGET = "(target)"  # from the header, but listed like a section
_DEBUG = re.compile(r"(\.nv\.merc)?(\.rela?)?\.(nv_)?debug_|\.nv\.debug")
# Names and the assembler's command line. From sm_100, ".nv.merc" sections double the others.
_BOOKKEEPING = re.compile(r"\.(sh)?strtab$|\.symtab_shndx$|\.note\.nv\.tkinfo$")
_OF_KERNEL = re.compile(r".*?\.(?:text|nv\.info|nv\.shared|nv\.local|nv\.constant\d+)\.(.+)")
# Attributes in .nv.info that begin with a symbol's number: the parameter bank, the frame size,
# the least and greatest stack size, and the register count. 0x0f is a list of externals.
_BEGIN_WITH_SYMBOL, _EXTERNALS = {0x0A, 0x11, 0x12, 0x23, 0x2F}, 0x0F
_VARIES_WITH_LINE_INFO = 0x5A  # opaque, and only in .nv.merc
_SIZED = 4  # the format of an attribute whose 16 bits are the length of what follows


@record("identity.cubin-comparison")
class CubinComparison:
    same: bool
    verdict: str
    only_debug: bool
    kernels: tuple[str, ...]  # the functions that differ, by symbol
    changes: tuple[Change, ...]


class _Section(NamedTuple):
    shown: str
    meaning: object


def compare(before: bytes, after: bytes, names: Sequence[object]) -> CubinComparison:
    """Raises InputError if one is not a whole cubin."""
    a, b = _read(before, names[0]), _read(after, names[1])
    if before == after:
        return CubinComparison(True, "The same, byte for byte.", False, (), ())
    differing = [name for name in {**a, **b} if a.get(name) != b.get(name)]
    changes = [
        Change(
            "section",
            name,
            *_shown(a.get(name), b.get(name)),
            matters=not (_DEBUG.match(name) or _BOOKKEEPING.match(name)),
        )
        for name in differing
    ]
    serious = [change.subject for change in changes if change.matters]
    owners = (match[1] for name in serious if (match := _OF_KERNEL.fullmatch(name)))
    kernels = sorted({name for name in owners if f".text.{name}" in a or f".text.{name}" in b})
    only_debug = not serious and any(map(_DEBUG.match, differing))
    if a[_TARGET].shown != b[_TARGET].shown:
        verdict = f"They are for different targets, {a[_TARGET].shown} and {b[_TARGET].shown}."
    elif kernels:
        verdict = f"{count(len(kernels), 'kernel differs', 'kernels differ')}: {some(kernels)}."
    elif serious:
        verdict = f"No kernel's code differs, but data or attributes do: {some(serious)}."
    elif only_debug:
        verdict = "Only debug data differs: the code and its data are the same."
    else:
        verdict = "Only notes or layout differ: the code and its data are the same."
    changes.sort(key=lambda change: not change.matters)
    return CubinComparison(False, verdict, only_debug, tuple(kernels), tuple(changes))


def _shown(*sections: _Section | None) -> tuple[str, str]:
    before, after = (section.shown if section else "absent" for section in sections)
    return before, after + ", other content" * (before == after)


def _read(data: bytes, name: object) -> dict[str, _Section]:
    try:
        elf: Any = ELFFile(io.BytesIO(data))
        if elf["e_machine"] != "EM_CUDA" or elf.elfclass != 64:
            raise InputError(f"{name} is an ELF file, but not a cubin")
        return dict(_sections(elf, data))
    except InputError:
        raise
    except (ELFError, struct.error, LookupError, ValueError, OverflowError, OSError) as error:
        raise InputError(f"{name} is a damaged cubin: {error}") from None


def _sections(elf: Any, data: bytes) -> Iterator[tuple[str, _Section]]:
    sections = list(elf.iter_sections())
    names = [section.name for section in sections]

    def content(section: Any) -> bytes:
        if section["sh_type"] == "SHT_NOBITS" or ".nv.shared" in section.name:
            return b""
        start, end = section["sh_offset"], section["sh_offset"] + section["sh_size"]
        if end > len(data) and section["sh_type"] == "SHT_PROGBITS":
            raise ValueError(f"{section.name} ends beyond the file")
        return data[start:end]

    tables = {
        number: _symbols(content(section), content(sections[section["sh_link"]]), names)
        for number, section in enumerate(sections)
        if section.name.endswith(".symtab")
    }
    # The top byte of the flags is a section's number; the rest holds the target.
    flags = elf["e_flags"] & 0xFFFFFF
    capability = (flags >> 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else flags) & 0xFF
    yield _TARGET, _Section(f"sm_{capability}", flags)
    for number, section in enumerate(sections):
        if number in tables:
            lasting = [symbol for symbol in tables[number] if not _DEBUG.match(symbol[1])]
            yield section.name, _Section(count(len(lasting), "symbol"), sorted(lasting))
        elif section.name:
            symbols = [symbol[0] for symbol in tables.get(section["sh_link"], ())]
            meaning = _meaning(section.name, content(section), symbols)
            size = count(section["sh_size"], "byte")
            if section.name.startswith(".nv.merc.nv.info"):
                size = "present"  # _VARIES_WITH_LINE_INFO changes its size
            yield section.name, _Section(size, (section["sh_flags"], meaning))


def _symbols(table: bytes, strings: bytes, sections: Sequence[str]) -> list[tuple[Any, ...]]:
    symbols = []
    for start, info, other, where, value, size in struct.iter_unpack("<IBBHQQ", table):
        name = strings[start : strings.index(0, start)]
        section = sections[where] if where < len(sections) else str(where)
        if b"_INTERNAL_" in name:  # a static's name holds a hash that changes with the options
            name = f"{section}+{value}".encode()
        symbols.append((name, section, info, other, value, size))
    return symbols


def _meaning(name: str, data: bytes, symbols: Sequence[bytes]) -> object:
    def symbol(number: int) -> bytes | int:
        return symbols[number] if number < len(symbols) else number

    def words(raw: bytes) -> list[bytes | int]:
        return [symbol(word) for (word,) in struct.iter_unpack("<I", raw)]

    name = name.removeprefix(".nv.merc")
    if name.startswith((".rel.", ".rela.")):
        entries = struct.iter_unpack("<QIIq" if name.startswith(".rela") else "<QII", data)
        return [(offset, kind, symbol(number), *rest) for offset, kind, number, *rest in entries]
    if name == ".nv.callgraph":
        return words(data)
    if name == ".nv.prototype":
        return [(symbol(number), rest) for number, rest in struct.iter_unpack("<II", data)]
    if name.startswith(".nv.capmerc."):
        return data[4:]  # after the number of its .text section
    if not name.startswith(".nv.info"):
        return data
    attributes, at = list[object](), 0
    while at < len(data):
        form, attribute, value = struct.unpack_from("<BBH", data, at)
        body = data[at + 4 : at + 4 + value * (form == _SIZED)]
        at += 4 + len(body)
        named = len(body) if attribute == _EXTERNALS else 4 * (attribute in _BEGIN_WITH_SYMBOL)
        if attribute != _VARIES_WITH_LINE_INFO:
            attributes.append((attribute, value, words(body[:named]), body[named:]))
    return attributes
