"""Job and done records of both versions, and which jobs are sound. No I/O."""

import enum
import errno
import math
import struct
from typing import NamedTuple

from identity.cuda.images import Shape
from identity.errors import IdentityError

GIB = 1 << 30
RAM_BYTES = 4 * GIB
# A PC's memory has a hole below 4 GiB. Each window is a guest range, and its offset in the file.
_WINDOWS = ((range(2 * GIB), 0), (range(4 * GIB, 6 * GIB), 2 * GIB))
_MOST_MAIL, _MOST_ELEMENTS, _MOST_BYTES = 4096, 1 << 26, 32 << 20
# The driver accepts grids of 2^63 blocks, which would keep the GPU from everyone for centuries.
_MOST_BLOCKS = 1 << 32

# Magic, version, seq, opcode, grid, block, shared bytes, n, flags; then eight or two u64.
JOB = {1: struct.Struct("<4sIQI3I3IIII8Q8x"), 2: struct.Struct("<4sIQI3I3IIII2Q184x")}
_JOB_MAGIC = {1: b"CUBB", 2: b"CBB2"}
# Magic, version, seq, status, bad, checksum, kernel ns, two u32, device name, host ns.
_DONE = "<4sIQIIdQII64sQ"


class Opcode(enum.IntEnum):
    """Named for their kernels."""

    MAIL = 1
    VADD = 2
    VADD_FAULTY = 3


class Status(enum.IntEnum):
    OK = 0
    BAD_JOB = 1
    CUDA_ERROR = 2
    IO_ERROR = 3


class JobError(IdentityError):
    def __init__(self, status: Status, code: int, reason: str) -> None:
        super().__init__(reason)
        self.status, self.code = status, code


class Job(NamedTuple):
    version: int
    seq: int
    opcode: int
    shape: Shape
    n: int
    flags: int
    data: tuple[int, ...]  # version 1: four pairs of address and length; 2: bytes in and out


class Work(NamedTuple):
    """A job that was found sound. It may touch these ranges of its files, and nothing else."""

    opcode: Opcode
    shape: Shape
    n: int
    inputs: tuple[range, ...]
    output: range


class Done(NamedTuple):
    status: Status = Status.OK
    err_code: int = 0
    bad: int = 0
    checksum: float = 0.0
    kernel_ns: int = 0
    written: int = 0


def parse(data: bytes, version: int) -> Job | None:
    """None for a short or foreign record, which means that there is no job."""
    if len(data) < JOB[version].size:
        return None
    magic, declared, seq, opcode, *rest = JOB[version].unpack_from(data)
    if (magic, declared) != (_JOB_MAGIC[version], version):
        return None
    shared_memory, n, flags, *words = rest[6:]
    shape = Shape(tuple(rest[:3]), tuple(rest[3:6]), shared_memory)
    return Job(version, seq, opcode, shape, n, flags, tuple(words))


def is_new(job: Job, last: int | None) -> bool:
    return last is None or (job.seq != last if job.version == 1 else job.seq > last)


def in_ram(job: Job) -> Work:
    """The work of a job of version 1. Raises JobError."""
    faulty = job.flags & 1 and job.opcode != Opcode.MAIL
    opcode = _opcode(Opcode.VADD_FAULTY if faulty else job.opcode, Opcode.VADD_FAULTY)
    _require(job.n, 0, "n is 0")
    mail, *operands = zip(job.data[::2], job.data[1::2], strict=True)
    if opcode is Opcode.MAIL:
        return _work(job, opcode, 0, _in_window(*mail, job.n))
    a, b, c = (_in_window(*operand, 4 * job.n) for operand in operands)
    return _work(job, opcode, 0, c, a, b)


def input_bytes(job: Job) -> int:
    """How much input a job of version 2 declares. Raises JobError if it is past a limit."""
    _require(1 <= job.n <= _MOST_ELEMENTS, errno.EINVAL, f"n is {job.n}")
    _require(max(job.data) <= _MOST_BYTES, errno.EINVAL, f"it declares {max(job.data)} bytes")
    return job.data[0]


def in_files(job: Job) -> Work:
    """The work of a job of version 2. Raises JobError."""
    opcode = _opcode(job.opcode, Opcode.VADD)
    size = job.n if opcode is Opcode.MAIL else 4 * job.n
    inputs = () if opcode is Opcode.MAIL else (range(size), range(size, 2 * size))
    fits = job.data[0] >= size * len(inputs) and job.data[1] >= size
    _require(fits, errno.EINVAL, f"its input or output is too short for n = {job.n}")
    return _work(job, opcode, errno.EINVAL, range(size), *inputs)


def done_record(job: Job, done: Done, device: str, host_ns: int) -> bytes:
    name = device.encode()[:63]  # A C client needs a final NUL.
    head = job.version, job.seq, done.status, done.bad, done.checksum, done.kernel_ns
    if job.version == 1:
        tail = len(name), job.opcode, name, host_ns, done.err_code
        return struct.pack(f"{_DONE}I4x", b"CUBD", *head, *tail)
    return struct.pack(f"{_DONE}136x", b"CBD2", *head, done.written, done.err_code, name, host_ns)


def _require(condition: object, code: int, reason: str) -> None:
    if not condition:
        raise JobError(Status.BAD_JOB, code, reason)


def _opcode(number: int, highest: Opcode) -> Opcode:
    _require(1 <= number <= highest, number, f"there is no opcode {number}")
    return Opcode(number)


def _in_window(address: int, length: int, used: int) -> range:
    _require(length >= used, 0, f"{length} bytes are declared at {address:#x}, and {used} needed")
    for window, offset in _WINDOWS:
        if address in window and address + used <= window.stop:
            start = offset + address - window.start
            return range(start, start + used)
    raise JobError(Status.BAD_JOB, 0, f"{used} bytes at {address:#x} are not inside one window")


def _work(job: Job, opcode: Opcode, code: int, output: range, *inputs: range) -> Work:
    mail = opcode is Opcode.MAIL
    _require(not mail or job.n <= _MOST_MAIL, code, f"{job.n} bytes are too many for mail")
    defaults = (1, 1, 1, 64, 1, 1) if mail else (-(-job.n // 256), 1, 1, 256, 1, 1)
    given = (*job.shape.grid, *job.shape.block)
    sizes = tuple(size or default for size, default in zip(given, defaults, strict=True))
    _require(math.prod(sizes[:3]) <= _MOST_BLOCKS, code, f"the grid {sizes[:3]} is too large")
    return Work(opcode, Shape(sizes[:3], sizes[3:], job.shape.shared_memory), job.n, inputs, output)
