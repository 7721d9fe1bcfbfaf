"""NVRTC runs apart from the caller's process, and neither can harm the other."""

import os
import socket
import time
from pathlib import Path

import psutil
import pytest

from identity import IdentityWarning, ToolchainError
from identity.toolchain.nvrtc import pool
from tests.cache.process import floating_point_mode
from tests.headers.support import tools
from tests.support import build, finish, start, value, write

pytestmark = pytest.mark.usefixtures("workdir")

TINY = "#define V __float_as_int(sqrtf(1e-40f))"
ROOT_OF_TINY = 507307239
ENDLESS = "#define A0 1+\n" + "".join(f"#define A{n + 1} A{n} A{n}\n" for n in range(60))
ENDLESS += "#if A60 1\n#endif"


@pytest.fixture
def no_workers(monkeypatch):
    monkeypatch.setattr(pool, "_idle", {})


def workers_in(folder):
    """A worker is in the caller's working directory only while it compiles."""
    found = psutil.process_iter(["cmdline", "cwd"])
    found = (p for p in found if p.info["cwd"] == str(folder))
    return [p for p in found if any(word.endswith("worker.py") for word in p.info["cmdline"] or ())]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.usefixtures("no_workers")
def test_constants_are_folded_under_the_default_floating_point_modes():
    with floating_point_mode("flush"):
        assert value(build(TINY)) == ROOT_OF_TINY


@pytest.mark.usefixtures("no_workers")
def test_where_no_process_can_be_started_it_compiles_here_uncached(monkeypatch):
    monkeypatch.setattr(pool, "_PYTHON", "/nonexistent")
    smallest = 5e-324
    with floating_point_mode("flush"), pytest.warns(IdentityWarning) as caught:
        artifacts = build(TINY), build(TINY)
        still_flushes = smallest * len(artifacts) == 0
    assert [(value(a), a.key) for a in artifacts] == [(ROOT_OF_TINY, None)] * 2
    assert (len(caught), still_flushes) == (1, True)
    assert "no process can be started" in str(caught[0].message)


def test_a_variable_that_changes_the_output_takes_effect_at_once(monkeypatch):
    first = build(kind="ltoir")
    monkeypatch.setenv("LLVM_OVERRIDE_PRODUCER", "another")
    second = build(kind="ltoir")
    assert second.key not in (None, first.key)
    assert second.data != first.data


def test_a_crash_of_nvrtc_is_an_error_and_the_next_compile_works():
    if tools().library.release < (13, 0):
        pytest.skip("no input is known to crash this NVRTC")
    code = """
        import resource, sys
        sys.dont_write_bytecode = True  # Python would leave files that are cut short.
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            build(options=["--fdevice-time-trace=trace"])
        except identity.ToolchainError as error:
            print(str(error).splitlines()[0])
        print(value(build()))
    """
    assert finish(start(code)).splitlines() == ["NVRTC crashed or was killed", "1"]


def test_no_temporary_folder_is_needed(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/nonexistent")
    monkeypatch.setenv("TMPDIR", "/nonexistent")
    monkeypatch.setattr("identity.toolchain.scratch._USUAL", ())
    assert build(options=["-DNEVER_SEEN_BEFORE"]).key


def test_a_process_that_may_start_no_thread_still_caches(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("threading.Thread.start", refuse)
    assert build().key


@pytest.mark.filterwarnings("ignore::identity.IdentityWarning")
def test_a_compile_that_outlasts_the_timeout_is_ended(workdir, monkeypatch):
    monkeypatch.setenv("IDENTITY_COMPILE_TIMEOUT", "1")
    with pytest.raises(ToolchainError, match="NVRTC was stopped after 1 s"):
        build(ENDLESS, options=["--time=-"])  # With this option, the analyser gives up at once.
    until(lambda: not workers_in(workdir))


def test_a_worker_ends_with_a_caller_that_is_killed(workdir):
    with start("build(sys.argv[1])", ENDLESS) as caller:
        until(lambda: workers_in(workdir))
        caller.kill()
    until(lambda: not workers_in(workdir))


def test_an_idle_worker_that_has_ended_is_replaced():
    build()
    for idle in pool._idle:
        with socket.socket(fileno=os.dup(idle._socket)) as connection:
            connection.shutdown(socket.SHUT_RDWR)
    assert value(build("#define V 2")) == 2


def test_the_caller_is_left_no_child_to_wait_for():
    code = """
        import psutil
        build()
        print(psutil.Process().children())
    """
    assert finish(start(code)) == "[]"


def test_a_child_that_is_forked_during_another_threads_compile_can_compile():
    """The forks are spread over the first compile of the process, with its imports."""
    write({"v.h": "".join(f"#define M{n}(x) x\n#if M{n}(0)\n#endif\n" for n in range(3000))})
    code = """
        import os, signal, threading
        source = '#include "v.h"\\n#define V '
        (thread := threading.Thread(target=build, args=[source + "0"])).start()
        children = []
        for number in range(1, 7):
            time.sleep(0.012 * number**1.5)
            if not (child := os.fork()):
                signal.alarm(100)
                os._exit(value(build(source + str(number))))
            children.append(child)
        thread.join()
        print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children))
    """
    assert finish(start(code)) == "1 2 3 4 5 6"


def test_a_library_that_was_replaced_is_not_run_under_the_old_key(monkeypatch, no_workers):
    library = type(tools().library)
    monkeypatch.setattr(library, "is_unchanged", lambda self: False)
    with pytest.warns(IdentityWarning, match="replaced after it was loaded"):
        assert build().key is None
    assert os.listdir() == []


@pytest.mark.parametrize(
    "between",
    [
        "os.closerange(3, 1000); files = [open(f'{n}.log', 'w') for n in range(20)]",
        "[os.dup2(os.open(os.devnull, os.O_RDWR), number) for number in range(3)]",
    ],
    ids=["closes all", "redirects"],
)
def test_a_program_that_becomes_a_daemon_keeps_its_descriptors_and_compiles(between):
    code = f"""
        import os
        for number in range(3):
            os.close(number)
        build(cache=False)
        {between}
        Path("result").write_text(str(value(build("#define V 2", cache=False))))
        assert not any(path.stat().st_size for path in Path().glob("*.log"))
        os._exit(0)
    """
    finish(start(code))
    assert Path("result").read_text() == "2"


def test_a_timeout_of_the_callers_own_reaches_the_caller():
    code = """
        import signal
        def give_up(*_):
            raise TimeoutError("mine")
        build(options=["-w"])
        signal.signal(signal.SIGALRM, give_up)
        signal.alarm(1)
        try:
            build(sys.argv[1], options=["-w"])
        except TimeoutError as error:
            print(error)
    """
    assert finish(start(code, ENDLESS)) == "mine"


def test_python_need_not_have_memfd_create(monkeypatch, no_workers):
    monkeypatch.delattr(os, "memfd_create")
    assert build().key
