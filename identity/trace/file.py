"""A process's trace on disk. It only grows, so a killed job's is whole up to its last frame.

    file    = MAGIC frame*
    frame   = length:u32 crc32(length):u32 crc32(payload):u32 payload
    payload = msgpack([tag, fields...])
    "begin"       version, rank, role
    "table"       number, [[kind, owner, name, form]...]     A number may be given anew.
    "tensors"     a table's number, a u64 for each of its rows
    "operations"  zlib(msgpack(operation, or the settings of those that follow)*), a u64 an operand
    "gap"         text
    "step"        end, has operations, and what has changed of random, settings and options
    "fold"        The steps so far were only the beginning of step 0.
    "fault"       why the trace ends here, and whether that spoils the steps before too
    "end"         The process has ended by itself.

Integers are little-endian. The frames before a "step" belong to it.
"""

import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import msgpack

from identity.errors import InputError
from identity.trace.model import (
    End,
    Key,
    Kind,
    Operand,
    Operation,
    Place,
    Role,
    Row,
    Source,
    Step,
    Tensors,
)

MAGIC, VERSION, SUFFIX = b"identity trace\n", 1, ".steps"
MOST_FOLDED = 1000  # A reader holds this many steps back, in case they are folded.
_FRAME = struct.Struct("<III")
_TABLES = 4096  # Inputs of ever new shapes would otherwise fill the memory.
_LARGEST = 1 << 28  # of a frame, in bytes

# The fields of an Operation, without its settings and without its operands' values.
OperationRow = tuple[Any, ...]


class Encoder:
    """Each method gives the bytes to append."""

    def __init__(self) -> None:
        self._tables: dict[tuple[Row, ...], int] = {}
        self._states: Sequence[Mapping[str, object]] = {}, {}, {}

    def begin(self, rank: int | None, role: str) -> bytes:
        return MAGIC + frame("begin", VERSION, rank, role)

    def tensors(self, rows: tuple[Row, ...], values: Sequence[int]) -> bytes:
        table = b""
        if (number := self._tables.get(rows)) is None:
            if len(self._tables) == _TABLES:
                self._tables.clear()
            number = self._tables[rows] = len(self._tables)
            table = frame("table", number, [(*key, form) for key, form in rows])
        return table + frame("tensors", number, _words(values))

    def step(self, end: End, has_operations: bool, *states: Mapping[str, object]) -> bytes:
        changes = [
            {
                name: now.get(name)
                for name in chain(now, before)
                if now.get(name) != before.get(name)
            }
            if now != before
            else {}
            for now, before in zip(states, self._states, strict=True)
        ]
        self._states = states
        return frame("step", end, has_operations, *changes)


class Batch:
    """Operations for one frame. Each is packed at once, so the garbage collector never sees it."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        self._pack = msgpack.Packer(unicode_errors="backslashreplace").pack
        self._settings: Mapping[str, str] | None = None

    def __len__(self) -> int:
        return len(self._packed)

    def add(self, row: OperationRow, settings: Mapping[str, str] | None) -> None:
        if settings is not None and settings is not self._settings:
            self._settings = settings
            self._packed.append(self._pack(settings))
        self._packed.append(self._pack(row))

    def encoded(self, values: Sequence[int]) -> bytes:
        return frame("operations", zlib.compress(b"".join(self._packed), 1), _words(values))


def frame(*fields: object) -> bytes:
    payload: bytes = msgpack.packb(fields, unicode_errors="backslashreplace")
    return _FRAME.pack(len(payload), _check(len(payload)), zlib.crc32(payload)) + payload


def _check(length: int) -> int:
    """Without it, a damaged length would look like the end of a killed job's trace."""
    return zlib.crc32(length.to_bytes(4, "little"))


def _words(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)


class Trace:
    """Raises InputError, here or while it is read, if the file is damaged or is no trace."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # These are known once the steps have been read.
        self.is_finished = self.is_spoilt = False
        self.fault: str | None = None
        try:
            tag, version, *rest = next(self._frames())
            if tag == "begin" and version > VERSION:
                raise InputError(f"{path} is of version {version}; upgrade kernel-identity")
            self.rank: int | None = None if rest[0] is None else int(rest[0])
            self.role = str(rest[1])
        except InputError:
            raise
        except (StopIteration, ValueError, TypeError, IndexError) as error:
            raise InputError(f"{path} is damaged: it has no beginning") from error

    def steps(self) -> Iterator[Step]:
        """The last may be what followed the last step. A step that was cut off is left out."""
        held: list[Step] = []
        try:
            for step in self._as_written(held):
                held.append(step)
                if step.number >= MOST_FOLDED or step.end >= End.MARK:
                    yield from held
                    held.clear()
        except InputError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, struct.error, zlib.error) as e:
            raise InputError(f"{self.path} is damaged: {e!r}") from e
        yield from held

    def _as_written(self, held: list[Step]) -> Iterator[Step]:
        tables: dict[int, list[Row]] = {}
        states: list[dict[str, Any]] = [{}, {}, {}]
        number = 0
        tensors: list[Tensors] = []
        operations: list[Operation] = []
        gaps: list[str] = []
        for tag, *fields in self._frames():
            if tag == "table":
                tables[fields[0]] = [Row(Key(Kind(k), o, n), form) for k, o, n, form in fields[1]]
            elif tag == "tensors":
                rows = tables[fields[0]]
                tensors.append(Tensors(rows, struct.unpack(f"<{len(rows)}Q", fields[1])))
            elif tag == "operations":
                operations += _operations(*fields)
            elif tag == "gap":
                gaps.append(str(fields[0]))
            elif tag == "fold":
                tensors[:0] = chain.from_iterable(step.tensors for step in held)
                operations[:0] = chain.from_iterable(step.operations or () for step in held)
                gaps[:0] = chain.from_iterable(step.gaps for step in held)
                number = 0
                held.clear()
            elif tag == "step":
                end, has_operations, *changes = fields
                states = list(map(_changed, states, changes))
                random, settings, options = states
                traced = operations if has_operations else None
                yield Step(number, End(end), tensors, random, settings, options, traced, gaps)
                number, tensors, operations, gaps = number + 1, [], [], []
            elif tag == "fault":
                self.fault, self.is_spoilt = str(fields[0]), bool(fields[1])
            elif tag == "end":
                self.is_finished = True

    def _frames(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as file:
                if file.read(len(MAGIC)) != MAGIC:
                    raise InputError(f"{self.path} is not a trace")
                while payload := self._payload(file):
                    yield msgpack.unpackb(payload, use_list=False)
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}") from error

    def _payload(self, file: BinaryIO) -> bytes | None:
        """None at the end, which may be in the middle of a frame, or zeros after a crash."""
        start = file.tell()
        if len(head := file.read(_FRAME.size)) < _FRAME.size or not any(head):
            return None
        length, of_length, checksum = _FRAME.unpack(head)
        if of_length == _check(length) and length <= _LARGEST:
            if len(payload := file.read(length)) < length:
                return None
            if zlib.crc32(payload) == checksum:
                return payload
        raise InputError(f"{self.path} is damaged at byte {start}")


def _changed(state: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    if not changes:
        return state
    return {name: value for name, value in {**state, **changes}.items() if value is not None}


def _operations(data: bytes, words: bytes) -> Iterator[Operation]:
    plain = zlib.decompressobj().decompress(data, _LARGEST)
    unpacker = msgpack.Unpacker(use_list=False, max_buffer_size=_LARGEST)
    unpacker.feed(plain)
    values = list(struct.unpack(f"<{len(words) // 8}Q", words))[::-1]
    settings = {}
    for item in unpacker:
        if isinstance(item, dict):
            settings = item
            continue
        name, source, place, arguments, kernels, random, rows = item
        operands = [Operand._make((Role(role), *rest, values.pop())) for role, *rest in rows]
        yield Operation(
            name, Source(source), Place(*place), arguments, kernels, random, operands, settings
        )
