"""Records are built and read here by the protocol's offsets, not by the bridge's own layouts."""

import errno
import os
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from identity.bridge import wire
from identity.bridge.server import Bridge
from identity.bridge.transport import Files, Ram
from identity.cli import main
from identity.errors import DriverError
from identity.verify import known_answers

GIB, MIB = 1 << 30, 1 << 20
TEXT = b"the little gpu man says you've got mail"
JOB, DONE, RAM, IN, OUT = map(Path, ("job", "done", "ram", "in", "out"))
MAIL, A, B, C = 0x1000, 16 * MIB, 4 * GIB, 6 * GIB - 8 * MIB


def job(version, seq=1, opcode=2, n=4, grid=(0, 0, 0), block=(0, 0, 0), shared=0, **more):
    data = bytearray(128 * version)
    struct.pack_into("<4sIQI", data, 0, (b"CUBB", b"CBB2")[version - 1], version, seq, opcode)
    struct.pack_into("<8I", data, 0x14, *grid, *block, shared, n)
    if version == 1:
        struct.pack_into("<I", data, 0x34, more.get("flags", 0))
        for name, at, address in (
            ("mail", 0x38, MAIL),
            ("a", 0x48, A),
            ("b", 0x58, B),
            ("c", 0x68, C),
        ):
            struct.pack_into("<QQ", data, at, *more.get(name, (address, 4 * n)))
    else:
        sizes = (0, n) if opcode == 1 else (8 * n, 4 * n)
        struct.pack_into("<QQ", data, 0x38, *more.get("sizes", sizes))
    return bytes(data)


def done():
    data = DONE.read_bytes()
    magic, version, seq, status, bad, checksum, kernel_ns = struct.unpack_from("<4sIQIIdQ", data)
    assert (magic, version, len(data)) in [(b"CUBD", 1, 128), (b"CBD2", 2, 256)]
    first, second, name, host_ns, last = struct.unpack_from("<II64sQI", data, 0x28)
    name = name.rstrip(b"\0").decode()
    assert version == 2 or first == len(name)
    own = {"opcode": second, "err": last} if version == 1 else {"written": first, "err": second}
    common = {"seq": seq, "status": status, "bad": bad, "checksum": checksum, "name": name}
    return SimpleNamespace(**common, **own, kernel_ns=kernel_ns, host_ns=host_ns)


def poke(address, data):
    with open(RAM, "r+b") as file:
        file.seek(address - 2 * GIB * (address >= 4 * GIB))
        file.write(bytes(data))


def peek(address, size):
    with open(RAM, "rb") as file:
        file.seek(address - 2 * GIB * (address >= 4 * GIB))
        return file.read(size)


def on_host(work, inputs, output):
    """Stands in for the kernels where there is no GPU."""
    if work.opcode == 1:
        output[:] = list(TEXT.ljust(work.n, b"\0")[: work.n])
    else:
        with np.errstate(all="ignore"):
            output[:] = inputs[0] + inputs[1] + (work.opcode == 3)
    return 1000


def bridge(version, execute=on_host, log=print):
    files = Ram(JOB, DONE, RAM) if version == 1 else Files(JOB, DONE, IN, OUT)
    RAM.touch()
    IN.write_bytes(bytes(32))
    files.prepare()
    return Bridge(files, execute, "Test GPU", log)


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def connect(request, workdir):
    """Gives a function that submits a record and returns the answer: here, or to the command."""

    def in_process(version):
        server = bridge(version)

        def submit(record):
            JOB.write_bytes(record)
            assert server.poll()
            return done()

        return submit

    def to_the_command(version):
        RAM.touch()
        IN.write_bytes(bytes(32))
        process = command(version, "--poll-ms", "1")
        request.addfinalizer(lambda: (process.terminate(), process.wait()))
        assert b"serving" in process.stderr.readline()

        def submit(record):
            DONE.unlink(missing_ok=True)
            Path("next").write_bytes(record)
            Path("next").replace(JOB)
            while not (DONE.exists() and DONE.stat().st_size):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.002)
            return done()

        return submit

    return in_process if request.param == "host" else to_the_command


def command(version, *more, **keywords):
    files = ["--ram", RAM] if version == 1 else ["--bridge", "--in", IN, "--out", OUT]
    line = [sys.executable, "-m", "identity", "bridge", "--job", JOB, "--done", DONE, *files, *more]
    return subprocess.Popen(line, stderr=subprocess.PIPE, **keywords)


def test_version_1_gives_the_known_answers(connect):
    submit, (a, b), n = connect(1), known_answers.operands(), 1 << 20
    assert RAM.stat().st_size == 4 * GIB
    poke(A, a), poke(B, b), poke(C - 4, b"\xee" * (4 * n + 8)), poke(MAIL, b"\xee" * 65)
    answer = submit(job(1, seq=0, n=n, c=(C, 8 * n)))
    assert (answer.seq, answer.status, answer.opcode, answer.bad, answer.err) == (0, 0, 2, 0, 0)
    assert answer.checksum == 392344090.5
    assert 0 < answer.kernel_ns < answer.host_ns
    assert "GPU" in answer.name or "NVIDIA" in answer.name
    assert peek(C - 4, 4 * n + 8) == b"\xee" * 4 + bytes(a + b) + b"\xee" * 4
    for seq, (opcode, flags) in enumerate([(3, 0), (2, 1), (77, 3)], 1):
        answer = submit(job(1, seq, opcode, n, flags=flags))
        assert (answer.status, answer.bad, answer.checksum) == (0, n, 392344090.5 + n)
    answer = submit(job(1, seq=9, opcode=1, n=64, flags=1))
    assert (answer.status, answer.bad, answer.checksum) == (0, 0, 0)
    assert peek(MAIL, 65) == TEXT.ljust(64, b"\0") + b"\xee"


def test_version_2_gives_the_known_answers_in_place(connect):
    submit, (a, b), n = connect(2), known_answers.operands(), 1 << 20
    IN.write_bytes(bytes(a) + bytes(b))
    OUT.write_bytes(b"\xee" * (4 * n + 1))
    inode = OUT.stat().st_ino
    answer = submit(job(2, seq=0, n=n))
    assert (answer.status, answer.bad, answer.written) == (0, 0, 4 * n)
    assert answer.checksum == 392344090.5
    assert (OUT.read_bytes(), OUT.stat().st_ino) == (bytes(a + b) + b"\xee", inode)
    IN.unlink()
    for seq, size in enumerate([10, 4096], 1):
        answer = submit(job(2, seq, opcode=1, n=size))
        assert (answer.status, answer.bad, answer.written) == (0, 0, size)
        assert OUT.read_bytes()[:size] == TEXT.ljust(size, b"\0")[:size]
    assert OUT.stat().st_size == 4 * n + 1


def test_any_launch_shape_and_any_floats_add_up(connect):
    submit, n = connect(2), 1001
    a, b = np.random.default_rng(0).standard_normal((2, n), np.float32) * np.float32(1e-3)
    a[::2] *= 1e20
    IN.write_bytes(bytes(a) + bytes(b))
    total = 0.0
    for value in (a + b).tolist():
        total += value
    for seq, shape in enumerate([((1, 0, 0), (32, 0, 0)), ((3, 2, 2), (4, 3, 2))]):
        answer = submit(job(2, seq, 2, n, *shape))
        assert (answer.status, answer.bad, answer.checksum) == (0, 0, total)
    IN.write_bytes(bytes(np.float32([np.nan, np.inf, 1e-44, 3e38, 1, -np.inf, 1e-44, 3e38])))
    assert submit(job(2, seq=9)).bad == 0


BAD_JOBS = {
    1: [
        ({"opcode": 9}, 1, 9),
        ({"opcode": 0}, 1, 0),
        ({"n": 0}, 1, 0),
        ({"opcode": 1, "n": 4097}, 1, 0),
        ({"opcode": 1, "mail": (MAIL, 3)}, 1, 0),
        ({"b": (B, 15)}, 1, 0),
        ({"a": (2 * GIB, 16)}, 1, 0),
        ({"c": (2 * GIB - 15, 16)}, 1, 0),
        ({"c": (4 * GIB - 1, 16)}, 1, 0),
        ({"c": (6 * GIB - 15, 16)}, 1, 0),
        ({"c": (2**64 - 8, 16)}, 1, 0),
        ({"n": 2**32 - 1}, 1, 0),
        ({"grid": (2**31 - 1, 65535, 65535)}, 1, 0),
    ],
    2: [
        ({"n": 0, "opcode": 9}, 1, errno.EINVAL),
        ({"n": 2**26 + 1, "sizes": (0, 0), "opcode": 9}, 1, errno.EINVAL),
        ({"sizes": (32 * MIB + 1, 16)}, 1, errno.EINVAL),
        ({"sizes": (32, 2**64 - 1)}, 1, errno.EINVAL),
        ({"sizes": (33, 16), "opcode": 9}, 3, errno.EIO),
        ({"sizes": (0, 0), "opcode": 9}, 1, 9),
        ({"opcode": 3}, 1, 3),
        ({"sizes": (31, 16)}, 1, errno.EINVAL),
        ({"sizes": (32, 15)}, 1, errno.EINVAL),
        ({"opcode": 1, "n": 4097}, 1, errno.EINVAL),
    ],
}


@pytest.mark.parametrize("version", [1, 2])
def test_a_bad_job_is_answered_writes_nothing_and_leaves_the_bridge_running(version, connect):
    submit = connect(version)
    untouched = RAM.stat().st_mtime_ns
    for seq, (fields, status, code) in enumerate(BAD_JOBS[version]):
        answer = submit(job(version, seq, **fields))
        assert (answer.seq, answer.status, answer.err) == (seq, status, code), fields
    assert (RAM.stat().st_mtime_ns, OUT.exists()) == (untouched, False)
    assert submit(job(version, seq=99)).status == 0


@pytest.mark.gpu
@pytest.mark.parametrize("connect", ["gpu"], indirect=True)
def test_a_launch_that_the_driver_refuses_gives_its_curesult(connect):
    submit = connect(2)
    for seq, fields in enumerate([{"block": (2048, 0, 0)}, {"shared": 2**32 - 1}]):
        answer = submit(job(2, seq, **fields))
        assert (answer.status, answer.err, OUT.exists()) == (2, 1, False)
    assert submit(job(2, seq=9)).status == 0


@pytest.mark.gpu
def test_once_exits_after_one_job(workdir):
    JOB.write_bytes(job(2, opcode=1))
    assert command(2, "--once").wait(60) == 0
    assert OUT.read_bytes() == b"the "


def test_the_last_bytes_of_each_window_can_be_used():
    work = wire.in_ram(wire.parse(job(1, a=(2 * GIB - 16, 99), c=(6 * GIB - 16, 16)), 1))
    assert work.inputs == (range(2 * GIB - 16, 2 * GIB), range(2 * GIB, 2 * GIB + 16))
    assert work.output == range(4 * GIB - 16, 4 * GIB)


@pytest.mark.parametrize(
    ("fields", "shape"),
    [
        ({"opcode": 1}, ((1, 1, 1), (64, 1, 1), 0)),
        ({"n": 257}, ((2, 1, 1), (256, 1, 1), 0)),
        ({"grid": (0, 5, 0), "block": (8, 0, 2), "shared": 7}, ((1, 5, 1), (8, 1, 2), 7)),
    ],
)
def test_zero_in_a_shape_is_the_default(fields, shape):
    assert wire.in_ram(wire.parse(job(1, **fields), 1)).shape == shape


@pytest.mark.parametrize(("version", "run"), [(1, [5, 4, 6, 0]), (2, [5, 6])])
def test_a_job_runs_when_its_seq_is_new(version, run, workdir):
    server, seen = bridge(version), []
    for seq in [5, 5, 4, 6, 6, 0]:
        JOB.write_bytes(job(version, seq))
        if server.poll():
            seen.append(done().seq)
    assert seen == run


@pytest.mark.parametrize("version", [1, 2])
def test_a_missing_short_or_foreign_record_is_no_job(version, workdir):
    server, good = bridge(version), job(version)
    assert not server.poll()
    for record in (
        b"",
        good[:-1],
        b"X" + good[1:],
        good[:4] + b"\7" + good[5:],
        2 * job(3 - version),
    ):
        JOB.write_bytes(record)
        assert not server.poll()
    JOB.unlink()
    os.mkfifo(JOB)
    assert not server.poll()
    assert not DONE.exists()


@pytest.mark.parametrize(("version", "in_place"), [(1, False), (2, True)])
def test_the_done_record_is_replaced_in_version_1_and_overwritten_in_2(version, in_place, workdir):
    DONE.write_bytes(b"\xee" * 300)
    JOB.write_bytes(job(version))
    with open(DONE, "rb") as old:
        bridge(version).poll()
        assert old.read().startswith(b"CBD2") == in_place
    assert DONE.stat().st_size == (300 if in_place else 128)


@pytest.mark.parametrize(
    ("error", "answer"), [(DriverError("no memory", 2), (2, 2)), (MemoryError(), (3, errno.ENOMEM))]
)
def test_a_failure_on_the_way_is_a_status(error, answer, workdir):
    def execute(*_):
        raise error

    JOB.write_bytes(job(2))
    bridge(2, execute).poll()
    assert (done().status, done().err, OUT.exists()) == (*answer, False)


def test_an_output_that_cannot_be_written_gives_its_errno(workdir):
    OUT.mkdir()
    JOB.write_bytes(job(2))
    bridge(2).poll()
    assert (done().status, done().err, done().written) == (3, errno.EISDIR, 0)


def test_a_ram_file_that_was_cut_short_is_a_status(workdir):
    server = bridge(1)
    os.truncate(RAM, MIB)
    JOB.write_bytes(job(1))
    server.poll()
    assert (done().status, done().err) == (3, errno.EIO)


def test_a_larger_ram_file_is_not_shrunk(workdir):
    RAM.touch()
    os.truncate(RAM, 5 * GIB)
    bridge(1)
    assert RAM.stat().st_size == 5 * GIB


def test_a_done_record_that_cannot_be_written_is_tried_again_and_the_job_is_not(workdir):
    lines = []
    server = bridge(2, log=lines.append)
    DONE.mkdir()
    JOB.write_bytes(job(2))
    with pytest.raises(IsADirectoryError):
        server.poll()
    DONE.rmdir()
    assert server.poll()
    assert (done().status, len(lines)) == (0, 1)


def test_once_waits_for_a_job(workdir):
    server = bridge(2)
    threading.Timer(0.05, JOB.write_bytes, [job(2, seq=7)]).start()
    server.serve(0.001, once=True)
    assert done().seq == 7


def test_without_a_gpu_the_command_exits_2_and_leaves_the_ram_file_alone(workdir):
    RAM.touch()
    process = command(1, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert b"the bridge needs a GPU" in process.communicate()[1]
    assert (process.returncode, RAM.stat().st_size) == (2, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("", "give --ram"), ("--bridge --in i", "give --ram"), ("--ram absent", "must exist")],
)
def test_the_flags_must_name_one_version(flags, message, workdir):
    result = CliRunner().invoke(main, f"bridge --job j --done d {flags}")
    assert result.exit_code == 2
    assert message in result.stderr


EDGES = [0, 2 * GIB, 4 * GIB, 6 * GIB, 2**64]
NEAR_AN_EDGE = st.builds(
    lambda edge, step: (edge + step) % 2**64, st.sampled_from(EDGES), st.integers(-40, 40)
)
SPAN = st.tuples(NEAR_AN_EDGE, NEAR_AN_EDGE)


@given(st.integers(1, 9), SPAN)
def test_accepted_work_lies_in_one_window_and_within_what_was_declared(n, span):
    address, length = span
    inside = address + 4 * n <= 2 * GIB or 4 * GIB <= address <= 6 * GIB - 4 * n
    try:
        output = wire.in_ram(wire.parse(job(1, n=n, c=span), 1)).output
    except wire.JobError:
        assert not inside or length < 4 * n
    else:
        assert inside
        assert len(output) == 4 * n <= length
        assert output.start == address - 2 * GIB * (address >= 4 * GIB)
