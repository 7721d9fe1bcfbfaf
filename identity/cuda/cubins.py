"""Reading a cubin, so that two can be compared section by section or by one digest.

Adding debug sections renumbers every symbol, so symbol numbers are replaced by names.
"""

import hashlib
import io
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from identity.artifacts import ArtifactIdentity, Kind
from identity.cuda import symbols as symbol_tables
from identity.cuda.symbols import GLOBALS, Symbol
from identity.errors import InputError
from identity.records.framing import frame_value

MAGIC = b"\x7fELF"
TARGET = "(target)"  # The target comes from the ELF header, but is listed like a section.
_DEBUG = re.compile(r"(\.nv\.merc)?(\.rela?)?\.(nv_)?debug_|\.nv\.debug")
_RELOCATIONS = re.compile(r"(\.nv\.merc)?\.rela?\.")
# Names and the assembler's command line. From sm_100, ".nv.merc" sections double the others.
_BOOKKEEPING = re.compile(r"\.(sh)?strtab$|\.symtab_shndx$|\.note\.nv\.tkinfo$")
# Attributes in .nv.info that begin with a symbol's number: the parameter bank, the frame size,
# the least and greatest stack size, and the register count. 0x0f is a list of externals.
_BEGIN_WITH_SYMBOL, _EXTERNALS = {0x0A, 0x11, 0x12, 0x23, 0x2F}, 0x0F
_VARIES_WITH_LINE_INFO = 0x5A  # This attribute is opaque, and occurs only in .nv.merc.
_ALLOCATED = 2  # SHF_ALLOC
_SIZED = 4  # the format of an attribute whose 16 bits are the length of what follows


class Section(NamedTuple):
    name: str
    size: int | None  # in `unit`s; None if it changes with debug data
    unit: str
    meaning: object  # its content, without what debug data changes

    @property
    def is_debug(self) -> bool:
        return bool(_DEBUG.match(self.name))

    @property
    def matters(self) -> bool:
        """Whether it is code, data, or an attribute such as launch bounds and cluster size."""
        return not (self.is_debug or _BOOKKEEPING.match(self.name))


def identity_of(cubin: bytes) -> ArtifactIdentity:
    """Raises InputError."""
    return ArtifactIdentity(None, Kind.CUBIN, digest_of(cubin), _former_digest(cubin))


def digest_of(cubin: bytes) -> str:
    """From the sections that matter, since the others hold paths. Raises InputError."""
    return _digest([section for section in read(cubin, "the kernel") if section.matters])


def _former_digest(cubin: bytes) -> str:
    """The first release digested only the sections that are loaded, and so missed attributes."""
    loaded = (s for s in ELFFile(io.BytesIO(cubin)).iter_sections() if s["sh_flags"] & _ALLOCATED)
    return _digest([(section.name, section["sh_size"], section.data()) for section in loaded])


def _digest(sections: object) -> str:
    return hashlib.sha256(frame_value(sections)).hexdigest()


def read(data: bytes, name: object) -> list[Section]:
    """The target, then every section. Raises InputError unless it is a whole cubin."""
    try:
        elf: Any = ELFFile(io.BytesIO(data))
        if elf["e_machine"] != "EM_CUDA" or elf.elfclass != 64:
            raise InputError(f"{name} is an ELF file, but not a cubin")
        return list(_sections(elf, data))
    except InputError:
        raise
    except (ELFError, struct.error, LookupError, ValueError, OverflowError, OSError) as error:
        raise InputError(f"{name} is a damaged cubin: {error}") from None


def _sections(elf: Any, data: bytes) -> Iterator[Section]:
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
        number: symbol_tables.parse(content(section), content(sections[section["sh_link"]]), names)
        for number, section in enumerate(sections)
        if section.name.endswith(".symtab")
    }
    # The top byte of the flags is a section's number; the rest holds the target.
    flags = elf["e_flags"] & 0xFFFFFF
    capability = (flags >> 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else flags) & 0xFF
    yield Section(TARGET, capability, "sm", flags)
    every = [symbol for table in tables.values() for symbol in table]
    movable = symbol_tables.are_movable(every)
    variables = {s.name: content(s) for s in sections if movable and s.name.endswith(GLOBALS)}
    described = {
        number: symbol_tables.by_content(table, variables)
        if movable
        else symbol_tables.by_place(table)
        for number, table in tables.items()
    }
    named = {number: [symbol[0] for symbol in table] for number, table in described.items()}
    for number, section in enumerate(sections):
        name, link = section.name, section["sh_link"]
        if number in tables:
            lasting = [symbol for symbol in described[number] if not _DEBUG.match(symbol[1])]
            yield Section(name, len(lasting), "symbol", sorted(lasting))
        elif name:
            meaning: Any = _meaning(name, content(section), named.get(link, ()))
            # _VARIES_WITH_LINE_INFO changes the size of these sections.
            size = None if name.startswith(".nv.merc.nv.info") else section["sh_size"]
            if movable and _RELOCATIONS.match(name) and name.endswith(GLOBALS):
                target = names[section["sh_info"]]
                meaning = _by_holder(meaning, target, tables[link], named[link])
            elif name in variables:
                meaning, size = symbol_tables.unnamed(name, variables[name], every), None
            if movable:
                name = symbol_tables.without_counters(name)
            yield Section(name, size, "byte", (section["sh_flags"], meaning))


def _by_holder(
    relocations: Sequence[Any], target: str, table: Sequence[Symbol], names: Sequence[bytes]
) -> list[tuple[Any, ...]]:
    """Pointers among the global data, each placed within the variable that holds it."""
    places = [(symbol_tables.holder(target, offset, table), rest) for offset, *rest in relocations]
    entries = [(names[number], within, *rest) for (number, within), rest in places]
    return sorted(entries, key=lambda entry: entry[:2])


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
        return data[4:]  # The first word is the number of its .text section.
    if not name.startswith(".nv.info"):
        return data
    attributes, at = list[object](), 0
    while at < len(data):
        form, attribute, value = struct.unpack_from("<BBH", data, at)
        body = data[at + 4 : at + 4 + value] if form == _SIZED else b""
        at += 4 + len(body)
        named = 4 if attribute in _BEGIN_WITH_SYMBOL else 0
        if attribute == _EXTERNALS:
            named = len(body)
        if attribute != _VARIES_WITH_LINE_INFO:
            attributes.append((attribute, value, words(body[:named]), body[named:]))
    return attributes
