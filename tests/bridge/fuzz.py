"""What must hold for any bytes in a job file or a ledger. With atheris installed:

python -m tests.bridge.fuzz job|ledger -max_total_time=180
"""

import sys
import tempfile
from pathlib import Path

from identity.bridge import wire
from identity.cli import ledger as command
from identity.errors import InputError
from identity.policies.ledger import file as ledger_file
from identity.policies.ledger.entries import Claim
from identity.text import printable
from tests.bridge.test_bridge import GIB, job
from tests.policies.ledger.test_ledger import GOOD, SAMPLE


def try_job(data):
    """A job gets a whole done record, and work that is accepted stays inside what was declared."""
    for version in 1, 2:
        record = (job(version)[:8] + data).ljust(128 * version, b"\0")
        parsed = wire.parse(record, version)
        assert (wire.parse(data, version) is None) or data[:8] == record[:8]
        try:
            if version == 2:
                wire.input_bytes(parsed)
            work = wire.in_ram(parsed) if version == 1 else wire.in_files(parsed)
        except wire.JobError as error:
            answer = wire.done_record(parsed, wire.Done(error.status, error.code), "GPU", 1)
            assert (len(answer), answer[8:16]) == (128 * version, record[8:16])
            continue
        spans = *work.inputs, work.output
        assert {len(span) for span in spans} == {work.n * (4 if work.inputs else 1)} != {0}
        assert min(*work.shape.grid, *work.shape.block) > 0
        if version == 2:
            assert all(span.stop <= parsed.data[0] <= 32 << 20 for span in work.inputs)
            assert work.output.stop <= parsed.data[1] <= 32 << 20
            continue
        declared = list(zip(parsed.data[::2], parsed.data[1::2], strict=True))
        for span, (address, length) in zip(spans, declared[bool(work.inputs) :], strict=False):
            assert span[0] // (2 * GIB) == span[-1] // (2 * GIB) < 2
            assert address == span.start + 2 * GIB * (span.start >= 2 * GIB)
            assert len(span) <= length


def try_ledger(data):
    """A ledger that is accepted can be shown, asked and rewritten, and loses no result."""
    try:
        ledger = ledger_file.parse(data)
    except InputError:
        return
    assert ledger_file.parse(ledger_file.render(ledger)) == ledger
    standing, again = ledger.standing(), ledger.merged(ledger.entries).standing()
    assert len(again) == len(standing)
    for entry in standing:
        assert entry in again
        printable(command._heading(entry.key) + command._line(entry)).encode()
        ledger.objection("abc", tuple(Claim), entry.key.platform)
        assert entry.outcome == "pass" or not ledger.earlier_pass(entry.key, entry.output)


TWICE = GOOD.replace(b"\n]", b"," + GOOD.splitlines()[1].replace(b'"pass"', b'"fail"') + b"]")
SEEDS = {
    "job": [job(version, opcode=opcode)[8:] for version in (1, 2) for opcode in (1, 2, 3)],
    "ledger": [GOOD, TWICE, SAMPLE.read_bytes()],
}

if __name__ == "__main__":
    import atheris

    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[sys.argv[1]]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.instrument_all()
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], globals()[f"try_{sys.argv[1]}"])
        atheris.Fuzz()
