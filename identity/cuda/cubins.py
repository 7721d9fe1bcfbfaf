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
from identity.errors import InputError
from identity.records.framing import frame_value

MAGIC = b"\x7fELF"
TARGET = "(target)"  # The target comes from the ELF header, but is listed like a section.
_DEBUG = re.compile(r"(\.nv\.merc)?(\.rela?)?\.(nv_)?debug_|\.nv\.debug")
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
    """From the sections that matter, since the others hold paths. Raises InputError."""
    sections = [section for section in read(cubin, "the kernel") if section.matters]
    return ArtifactIdentity(None, Kind.CUBIN, _digest(sections), _former_digest(cubin))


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
        number: _symbols(content(section), content(sections[section["sh_link"]]), names)
        for number, section in enumerate(sections)
        if section.name.endswith(".symtab")
    }
    # The top byte of the flags is a section's number; the rest holds the target.
    flags = elf["e_flags"] & 0xFFFFFF
    capability = (flags >> 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else flags) & 0xFF
    yield Section(TARGET, capability, "sm", flags)
    for number, section in enumerate(sections):
        if number in tables:
            lasting = [symbol for symbol in tables[number] if not _DEBUG.match(symbol[1])]
            yield Section(section.name, len(lasting), "symbol", sorted(lasting))
        elif section.name:
            symbols = [symbol[0] for symbol in tables.get(section["sh_link"], ())]
            meaning = _meaning(section.name, content(section), symbols)
            # _VARIES_WITH_LINE_INFO changes the size of these sections.
            size = None if section.name.startswith(".nv.merc.nv.info") else section["sh_size"]
            yield Section(section.name, size, "byte", (section["sh_flags"], meaning))


def _symbols(table: bytes, strings: bytes, sections: Sequence[str]) -> list[tuple[Any, ...]]:
    symbols = []
    for start, info, other, where, value, size in struct.iter_unpack("<IBBHQQ", table):
        name = strings[start : strings.index(0, start)]
        section = sections[where] if where < len(sections) else str(where)
        # The name of a static holds a hash that changes with the options.
        if b"_INTERNAL_" in name:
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
