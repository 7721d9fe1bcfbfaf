"""Adding to a ledger: without locks, beside other writers, and whatever becomes of a writer."""

import errno
import fcntl
import itertools
import json
import os
import resource
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from identity.cli import main
from identity.errors import InputError
from identity.policies.ledger import file as ledger_file
from identity.policies.ledger import lock, text
from identity.policies.ledger.entries import Ledger
from tests.policies.ledger.test_ledger import SAMPLE, entry
from tests.support import finish, start

PATH = Path("l.json")


@pytest.fixture(autouse=True)
def no_locks(workdir, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(ledger_file, "_unsorted", set())


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(lock, "FIRST_LEASE", 0)


def add(*names):
    for name in names:
        ledger_file.add(PATH, entry(name=name))


def names():
    """As a new process reads them, from a copy of the one file."""
    return sorted({e.key.name for e in text.parse(PATH.read_bytes()).entries})


def forget(name):
    prefix = entry(name=name).key.digest[:12]
    assert CliRunner().invoke(main, ["ledger", str(PATH), "--forget", prefix]).exit_code == 0


def test_a_result_neither_rewrites_nor_decodes_the_others(monkeypatch):
    shutil.copy(SAMPLE, PATH)
    before, inode, decoded = ledger_file.read(PATH), PATH.stat().st_ino, []
    decode = text.from_json
    monkeypatch.setattr(
        text, "from_json", lambda cls, data: decoded.extend(data["entries"]) or decode(cls, data)
    )
    add("k")
    assert ledger_file.read(PATH) == before.merged([entry()])
    assert {each["key"]["name"] for each in decoded} == {"k"}
    assert PATH.read_bytes().startswith(SAMPLE.read_bytes().removesuffix(text.END))
    assert (PATH.stat().st_ino, os.listdir()) == (inode, [PATH.name])
    assert json.loads(PATH.read_bytes())["version"] == 1


def test_a_ledger_reads_the_same_before_and_after_it_is_sorted():
    results = [entry(name="z"), entry("fail"), entry(), entry("fail", output="later")]
    for result in results:
        ledger_file.add(PATH, result)
        read = ledger_file.read(PATH)
    assert read.entries == (results[2], results[3], results[0])
    ledger_file.sort_appended()
    assert PATH.read_bytes() == text.render(read)


@pytest.mark.parametrize(
    "save",
    [
        lambda old: old.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda old: old.replace("\n", "\r\n").encode(),
        lambda old: old.encode("utf-16"),
        lambda old: old.rstrip().encode() + b"\t",
        lambda old: json.dumps(json.loads(old), indent="\t").encode(),
    ],
)
def test_a_ledger_that_an_editor_saved_takes_new_results(save):
    PATH.write_bytes(save(SAMPLE.read_text()))
    add("a", "b")
    assert ledger_file.read(PATH) == ledger_file.read(SAMPLE).merged(entry(name=n) for n in "ab")


def test_a_copy_by_hard_link_does_not_change():
    add("a")
    os.link(PATH, "copy")
    add("b")
    assert (len(ledger_file.read("copy").entries), names()) == (1, ["a", "b"])


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_branches_that_verify_different_kernels_merge():
    for branch, name in ("ours", "b"), ("theirs", "s"):
        shutil.copy(SAMPLE, branch)
        ledger_file.add(branch, entry(name=name))
    ledger_file.sort_appended()
    subprocess.run(["git", "merge-file", "ours", SAMPLE, "theirs"], check=True)
    assert ledger_file.read("ours") == ledger_file.read(SAMPLE).merged(entry(name=n) for n in "bs")


class Killed(BaseException):
    pass


def test_a_writer_that_stops_within_a_write_loses_no_other_entry(monkeypatch):
    add("a", "b")
    before, length = PATH.read_bytes(), len(text.addition(entry(name="c")))
    pwrite, left = os.pwrite, [0]

    def write(descriptor, data, offset):
        if not left[0]:
            raise Killed
        left[0] -= (written := pwrite(descriptor, data[: left[0]], offset))
        return written

    monkeypatch.setattr(os, "fsync", lambda _: None)
    padding = length - len(text.END)
    edges = {0, 1, *range(padding - 1, padding + 7), *range(padding + length - 7, padding + length)}
    for count in sorted(edges | set(range(0, padding + length, 23))):
        PATH.write_bytes(before)
        with monkeypatch.context() as patch, pytest.raises(Killed):
            left[0] = count
            patch.setattr(os, "pwrite", write)
            add("c")
        assert names() in (["a", "b"], ["a", "b", "c"])
        add("d")
        assert {"a", "b", "d"} <= set(names()) and json.loads(PATH.read_bytes())


def test_a_file_that_was_cut_short_is_still_damaged():
    data = text.render(Ledger((entry(name="a"), entry("fail"))))
    for length in range(1, len(data) - 1):
        with pytest.raises(InputError, match="not JSON"):
            text.parse(data[:length])


@pytest.mark.parametrize("write", [lambda: add("c"), lambda: ledger_file.update(PATH, grow)])
def test_a_disk_that_fills_up_leaves_the_file_as_it_was(write):
    add("a", "b")
    before, limits = PATH.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match=r"cannot update the ledger l\.json: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 50, limits[1]))
        try:
            write()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (PATH.read_bytes(), os.listdir()) == (before, [PATH.name])


def grow(ledger):
    return ledger.merged([entry(name="c")])


@pytest.mark.parametrize("slow", [lambda: add("c"), lambda: forget("a")], ids=["add", "forget"])
def test_a_writer_that_stalls_at_any_call_harms_nobody_who_overtakes_it(slow, impatient):
    calls = "listdir", "open", "utime", "pread", "pwrite", "fsync", "replace", "unlink"

    def stalling(plain, countdown):
        def call(*arguments, **keywords):
            if next(countdown) == 0:
                add("x", "y")
            return plain(*arguments, **keywords)

        return call

    for stall_at in itertools.count():
        PATH.write_bytes(text.render(Ledger((entry(name="a"), entry(name="b")))))
        countdown = itertools.count(-stall_at)
        with pytest.MonkeyPatch.context() as patch:
            for name in calls:
                patch.setattr(os, name, stalling(getattr(os, name), countdown))
            slow()
        if next(countdown) <= 0:
            break
        assert names() in (list("abcxy"), list("bxy"))
        assert os.listdir() == [PATH.name]
    assert stall_at >= len(calls)


def test_a_take_over_that_fails_is_left_for_the_next_writer(monkeypatch, impatient):
    add("a")
    lock.Lock(PATH, 0)
    with PATH.open("r+b") as stalled:
        with monkeypatch.context() as patch, pytest.raises(InputError):
            patch.setattr(os, "fsync", lambda _: os.close(-1))
            add("b")
        add("c")
        stalled.write(b"late")
    assert (names(), os.listdir()) == (["a", "c"], [PATH.name])


WRITER = """
    from identity.policies.ledger import file, lock
    from identity.records import replace
    lock.FIRST_LEASE = 1
    sample = file.read(sys.argv[3]).entries[0]
    print(flush=True), input()
    for n in range(int(sys.argv[2])):
        file.add("l.json", replace(sample, key=replace(sample.key, name=f"{sys.argv[1]}-{n}")))
        print(n, flush=True)
"""


def test_concurrent_and_killed_writers_and_forget_lose_no_record():
    add("old-1", "old-2")
    doomed, other = processes = [start(WRITER, *w, SAMPLE) for w in (("x", 10_000), ("a", 15))]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    thread = threading.Thread(target=add, args=[f"b-{n}" for n in range(15)])
    thread.start()
    forget("old-1"), forget("old-2")
    thread.join()
    reported = [doomed.stdout.readline()]
    time.sleep(0.01)
    doomed.kill()
    reported += doomed.stdout.read().split()
    doomed.communicate(), finish(other)
    add("last")
    assert set(names()) >= {f"{name}-{n}" for name in "ab" for n in range(15)}
    assert set(names()) >= {f"x-{int(n)}" for n in reported}
    assert not any(name.startswith("old") for name in names())
    assert os.listdir() == [PATH.name]
