"""Where each version keeps its records and its data.

Data is read and written, never mapped: a mapping of a file that was cut short, or of a full tmpfs,
would end the bridge with SIGBUS where these calls return an error.
"""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from identity.bridge import wire
from identity.bridge.wire import Job, JobError, Status, Work

_CHUNK = 1 << 20  # the most that a debugfs node takes in one call


class Ram(NamedTuple):
    """Version 1: the data lies in the file that backs the guest's memory."""

    job: Path
    done: Path
    ram: Path
    version: int = 1

    def prepare(self) -> None:
        if self.ram.stat().st_size < wire.RAM_BYTES:
            os.truncate(self.ram, wire.RAM_BYTES)

    def accept(self, job: Job) -> tuple[Work, list[memoryview]]:
        work = wire.in_ram(job)
        return work, [_read(self.ram, span) for span in work.inputs]

    def deliver(self, work: Work, output: memoryview) -> None:
        _write(self.ram, output, work.output.start)

    def finish(self, record: bytes) -> None:
        draft = self.done.with_name(f".{self.done.name}.new")
        draft.unlink(missing_ok=True)
        _write(draft, memoryview(record), flags=os.O_CREAT | os.O_EXCL)
        draft.replace(self.done)


class Files(NamedTuple):
    """Version 2: the files may be a kernel module's nodes, so they are only written in place."""

    job: Path
    done: Path
    input: Path
    output: Path
    version: int = 2

    def prepare(self) -> None:
        self.output.parent.stat()

    def accept(self, job: Job) -> tuple[Work, list[memoryview]]:
        try:
            data = _read(self.input, range(wire.input_bytes(job)))
        except OSError as error:
            raise JobError(Status.IO_ERROR, errno.EIO, str(error)) from error
        work = wire.in_files(job)
        return work, [data[span.start : span.stop] for span in work.inputs]

    def deliver(self, work: Work, output: memoryview) -> None:
        _write(self.output, output, flags=os.O_CREAT)

    def finish(self, record: bytes) -> None:
        _write(self.done, memoryview(record), flags=os.O_CREAT)


def pending(files: Ram | Files) -> Job | None:
    """The job in the job file, whether or not it has been run."""
    try:
        with _opened(files.job, os.O_RDONLY) as descriptor:
            return wire.parse(os.read(descriptor, wire.JOB[files.version].size), files.version)
    except (FileNotFoundError, BlockingIOError):
        return None


@contextlib.contextmanager
def _opened(path: Path, flags: int, offset: int = 0) -> Iterator[int]:
    # A FIFO must not stall the bridge, so the file is opened without blocking.
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    try:
        if offset:  # A debugfs node may not be able to seek.
            os.lseek(descriptor, offset, os.SEEK_SET)
        yield descriptor
    finally:
        os.close(descriptor)


def _read(path: Path, span: range) -> memoryview:
    data = rest = memoryview(bytearray(len(span)))
    if span:
        with _opened(path, os.O_RDONLY, span.start) as descriptor:
            while rest:
                if not (count := os.readv(descriptor, [rest[:_CHUNK]])):
                    raise OSError(errno.EIO, f"{len(rest)} bytes are missing", str(path))
                rest = rest[count:]
    return data


def _write(path: Path, data: memoryview, offset: int = 0, flags: int = 0) -> None:
    with _opened(path, os.O_WRONLY | flags, offset) as descriptor:
        while data:
            if not (count := os.write(descriptor, data[:_CHUNK])):
                raise OSError(errno.ENOSPC, "it takes no more", str(path))
            data = data[count:]
