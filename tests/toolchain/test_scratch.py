import errno
import fcntl
import os
import signal
import subprocess
import tempfile
import time

import pytest

from identity.errors import ToolchainError
from identity.toolchain import scratch
from tests.support import build, start, write

HOLD = """
    from identity.toolchain import scratch
    with scratch.folder() as folder:
        (folder / "kernel.ii").touch()
        print(folder.name, flush=True)
        input()
"""


@pytest.fixture(autouse=True)
def tmpdir(workdir, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("TMPDIR", str(workdir))


def test_the_next_miss_clears_what_a_killed_compile_left_and_nothing_else():
    os.mkdir("identity-checkout")
    with start(HOLD) as living, start(HOLD) as killed:
        kept, left = (process.stdout.readline().strip() for process in (living, killed))
        killed.send_signal(signal.SIGKILL)
        killed.wait()
        assert os.path.exists(left)
        build()
        assert sorted(os.listdir()) == sorted([kept, "identity-checkout"])
        living.communicate("\n")


def test_what_another_machine_made_or_we_kept_goes_only_after_a_day():
    os.mkdir(foreign := "identity-00000000-0123456789abcdef")
    names = [foreign, scratch.keep("k.cu", b"").parent.name]
    scratch.clear_abandoned()
    assert sorted(os.listdir()) == names
    for name in names:
        os.utime(name, (0, time.time() - 25 * 3600))
    scratch.clear_abandoned()
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["gone", "a,b"])
def test_a_folder_that_cannot_be_used_is_passed_over(name, workdir, monkeypatch):
    os.mkdir("a,b")
    monkeypatch.setattr(tempfile, "tempdir", str(workdir / name))
    with scratch.folder() as folder:
        assert folder.parent == workdir


def test_with_no_folder_at_all_the_error_names_the_variable(monkeypatch):
    monkeypatch.setenv("TMPDIR", "/nonexistent")
    monkeypatch.setattr(scratch, "_USUAL", ())
    with pytest.raises(ToolchainError, match="TMPDIR"), scratch.folder():
        pass


def test_a_folder_that_others_can_replace_is_reached_by_its_descriptor(workdir):
    workdir.chmod(0o2777)
    with scratch.folder() as folder:
        (folder / "out").write_text("ours")
        (name,) = os.listdir()
        os.rename(name, "moved")
        os.makedirs(f"{name}/{name}")
        write({f"{name}/out": "theirs", f"{name}/{name}/out": "theirs"})
        assert subprocess.check_output(["cat", folder / "out"]) == b"ours"
    assert (os.listdir("moved"), len(os.listdir(name))) == ([], 2)
    with scratch.folder() as again:
        assert again.exists() and not folder.exists()
    assert sorted(os.listdir()) == [name, "moved"]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_a_folder_in_use_is_left_alone(number, monkeypatch):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with scratch.folder() as folder:
        scratch.clear_abandoned()
        assert folder.exists()
    assert os.listdir() == []


def test_a_job_that_runs_for_days_keeps_its_folder():
    with scratch.folder() as folder:
        os.utime(folder, (0, time.time() - 25 * 3600))
        scratch.clear_abandoned()
        assert folder.exists()
