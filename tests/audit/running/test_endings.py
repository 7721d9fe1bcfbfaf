"""A job leaves a report however it ends, and ends as it would without us."""

import os
import signal
import tempfile
import time

import pytest

from identity import audit
from tests.audit.running.support import begin, eventually, modules, report_of, running
from tests.audit.support import codes
from tests.support import write

WAIT = "print(flush=True)\nimport sys; sys.stdin.read()"


@pytest.fixture(autouse=True)
def late(workdir):
    write({"late.py": ""})


@pytest.mark.parametrize(
    "wait",
    [
        WAIT,
        "print(flush=True)\nwhile True: pass",
        # This call is not interrupted by a signal, as that of a hung collective is not.
        "import ctypes; c, lock = ctypes.CDLL(None), bytes(64); c.pthread_mutex_lock(lock)\n"
        "print(flush=True); c.pthread_mutex_lock(lock)",
    ],
    ids=["reading", "busy", "hung in C"],
)
def test_sigterm_leaves_a_whole_report_and_the_status(wait):
    with running(f"import late\n{wait}") as job:
        job.terminate()
        assert (job.wait(60), job.stderr.read()) == (-signal.SIGTERM, "")
    report = audit.read("report.json")
    assert "late" in modules(report.runtime) and "run-unfinished" not in codes(report)


def test_the_programs_own_handler_decides_and_sees_nothing_of_ours():
    script = """
    import signal, sys
    def stop(*_):
        import late
        sys.exit(5)
    assert signal.signal(signal.SIGTERM, stop) is signal.SIG_DFL
    assert signal.signal(signal.SIGTERM, stop) is stop
    print(flush=True)
    sys.stdin.read()
    """
    with running(script) as job:
        job.terminate()
        assert job.wait(60) == 5
    assert "late" in modules(audit.read("report.json").runtime)


def test_a_handler_that_puts_the_default_back_and_kills_itself_still_leaves_a_report():
    script = """
    import os, signal, sys, time
    def stop(*_):
        import late
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)
    signal.signal(signal.SIGTERM, stop)
    print(flush=True)
    sys.stdin.read()
    """
    with running(script) as job:
        job.terminate()
        assert job.wait(60) == -signal.SIGTERM
    assert "late" in modules(audit.read("report.json").runtime)


def test_a_job_that_is_killed_leaves_a_recent_report_that_says_so():
    with running(f"import time; time.sleep(0.5); import late\n{WAIT}") as job:
        eventually(lambda report: "late" in modules(report.runtime))
        job.kill()
    assert "run-unfinished" in codes(audit.read("report.json"))


def test_an_earlier_report_is_not_left_to_pass_for_that_of_a_job_that_was_killed_at_once():
    report_of("import late")
    with begin("import os; os.kill(os.getpid(), 9)") as job:
        assert job.wait() == -signal.SIGKILL
    eventually(lambda report: report.pid == job.pid and "run-unfinished" in codes(report))


def test_os_exit_leaves_a_report():
    with begin("import late, os; os._exit(3)") as job:
        assert job.wait() == 3
    assert "late" in modules(audit.read("report.json").runtime)


def test_the_program_has_no_thread_or_child_of_ours():
    script = """
    import os, threading
    assert threading.enumerate() == [threading.main_thread()]
    try:
        raise AssertionError(os.wait())
    except ChildProcessError:
        pass
    """
    assert report_of(script).workers == ()


def test_the_jobs_folder_goes_when_it_has_ended():
    with tempfile.TemporaryDirectory() as scratch:
        with running(WAIT, TMPDIR=scratch):
            assert os.listdir(scratch)
        deadline = time.monotonic() + 60
        while os.listdir(scratch):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_without_its_folder_the_job_writes_the_report_itself(tmp_path):
    script = """
    import late, os
    from identity.audit.running.orders import Orders
    os.rename(Orders.given().folder, 'moved')
    """
    report = report_of(script, TMPDIR=str(tmp_path))
    assert "late" in modules(report.runtime) and report.workers is None


def test_audit_pid_gets_the_inside_view_as_it_is_now():
    script = """
    import os, sys
    print(flush=True)
    input()
    import late
    os.environ["NCCL_ALGO"] = "Ring"
    print(flush=True)
    sys.stdin.read()
    """
    with running(script) as job:
        assert modules(audit.report(job.pid).runtime) == ["__main__"]
        print(file=job.stdin, flush=True)
        job.stdout.readline()
        runtime = audit.report(job.pid).runtime
    assert "late" in modules(runtime) and runtime.environment["NCCL_ALGO"] == "Ring"


def test_no_secret_is_written_anywhere(tmp_path):
    secrets = {"NCCL_AUTH_TOKEN": "hunter2", "NCCL_UNKNOWN": "hunter2", "HF_TOKEN": "hunter2"}
    script = f"import os; os.environ['NCCL_UNKNOWN'] = 'hunter2!'\n{WAIT}"
    with running(script, "--password=hunter2", TMPDIR=str(tmp_path), **secrets):
        eventually(lambda report: report.runtime.live.history)
        texts = [file.read_text() for file in tmp_path.rglob("*.json")]
    assert len(texts) > 1 and not any("hunter2" in text or "_TOKEN" in text for text in texts)


def test_a_terminated_fork_does_not_wake_its_parents_event_loop():
    report_of("""
    import asyncio, multiprocessing, signal, time
    def work(ready):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        ready.set(), time.sleep(60)
    async def main():
        told, context = [], multiprocessing.get_context("fork")
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.append, "stop")
        worker = context.Process(target=work, args=[ready := context.Event()])
        worker.start(), ready.wait(), worker.terminate(), worker.join()
        await asyncio.sleep(0.1)
        assert (told, worker.exitcode) == ([], -signal.SIGTERM)
    asyncio.run(main())
    """)


def test_a_fork_keeps_what_c_code_has_made_of_sigterm():
    report_of("""
    import ctypes, os, signal
    ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_IGN))
    if not (child := os.fork()):
        signal.raise_signal(signal.SIGTERM), os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    """)


def test_sigterm_writes_nothing_into_the_files_of_a_daemon():
    script = f"import os\nos.closerange(3, 4096)\nkept = [open('data', 'a') for _ in '12']\n{WAIT}"
    with running(script) as job:
        job.terminate()
        assert (job.wait(60), os.path.getsize("data")) == (-signal.SIGTERM, 0)


def test_a_write_to_a_closed_stderr_is_not_taken_for_sigterm():
    script = "import ctypes, time; ctypes.CDLL(None).perror(b'warning'); time.sleep(0.5)"
    with begin(script, prefix=["sh", "-c", 'exec "$@" 2>&-', "sh"]) as job:
        assert job.wait(60) == 0


def test_what_was_imported_just_before_an_exec_is_in_the_report():
    with begin("import late, os; os.execvp('true', ['true'])") as job:
        assert job.wait(60) == 0
    assert "run-unfinished" not in codes(eventually(lambda r: "late" in modules(r.runtime)))


def test_the_program_can_mock_open_and_pickle_what_we_wrap():
    report_of("""
    import os, pickle, signal, time
    from unittest import mock
    for function in os._exit, os.putenv, os.execv, signal.signal:
        assert pickle.loads(pickle.dumps(function)) is function
    with mock.patch("builtins.open") as opened:
        import late
        time.sleep(1.5)
    assert not opened.called, opened.call_args_list
    """)
