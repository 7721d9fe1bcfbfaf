"""The processes that a script starts are in its report."""

import sys

import pytest

from tests.audit.running.support import differences, modules, report_of
from tests.audit.support import codes, extension
from tests.support import write

pytestmark = pytest.mark.usefixtures("workdir")

WORK = "import os, sys\ndef work(*_):\n    os.environ['NCCL_ALGO'] = os.environ.get('WANTED', '')\n"
MULTIPROCESSING = """
import multiprocessing, work
if __name__ == "__main__":
    worker = multiprocessing.get_context("{}").Process(target=work.work)
    worker.start(), worker.join()
"""
CHILD = "import os, subprocess, sys\nsubprocess.run({}, check=True)"
COMMAND = "[sys.executable, '-c', 'import work; work.work()']"
SHELL = "f'{sys.executable} -c \"import work; work.work()\"', shell=True"
BY_NAME = "{**os.environ, 'PYTHONPATH': sys_path, 'PATH': os.path.dirname(sys.executable)}"


@pytest.mark.parametrize(
    "script",
    [
        *map(MULTIPROCESSING.format, ("fork", "spawn", "forkserver")),
        CHILD.format(COMMAND),
        CHILD.format(SHELL),
        CHILD.format(COMMAND + ", env={'WANTED': os.environ['WANTED'], 'PYTHONPATH': sys_path}"),
        CHILD.format("['python3', '-c', 'import work; work.work()'], env=" + BY_NAME),
        "import os; os.environ['PYTHONPATH'] = sys_path" + MULTIPROCESSING.format("spawn"),
        # The end of the block sends the worker SIGTERM.
        "import multiprocessing, work\nwith multiprocessing.Pool(1) as p: p.map(work.work, [1])",
    ],
    ids="fork spawn forkserver subprocess shell own-environment by-name own-path pool".split(),  # noqa: SIM905
)
def test_a_setting_of_a_worker_is_a_difference(script):
    write({"work.py": WORK})
    script = script.replace("sys_path", "os.environ['PYTHONPATH'].split(':', 1)[-1]")
    ring, tree = (report_of(script, WANTED=wanted) for wanted in ("Ring", "Tree"))
    [difference] = differences(ring, tree)
    assert difference.startswith("variable NCCL_ALGO, in the worker")
    assert "run-unfinished" not in codes(ring)


def test_however_a_pool_shares_its_tasks_it_is_one_worker():
    write({"a.py": "", "b.py": ""})
    script = """
    import importlib, multiprocessing, sys
    def load(name):
        importlib.import_module(name)
    for names in sys.argv[1:]:
        with multiprocessing.Pool(1) as pool:
            pool.map(load, names)
    """
    together, apart = report_of(script, "ab"), report_of(script, "b", "a", "a")
    assert [modules(worker.runtime) for worker in apart.workers] == [["__main__", "a", "b"]]
    assert together.digest == apart.digest


def test_one_odd_worker_among_many_is_a_difference():
    script = """
    import os, sys
    for algorithm in sys.argv[1:]:
        if not os.fork():
            os.environ["NCCL_ALGO"] = algorithm
            sys.exit()
        os.wait()
    """
    usual, odd = report_of(script, "Ring", "Ring"), report_of(script, "Ring", "Tree")
    assert differences(usual, odd) == ["variable NCCL_ALGO, in the worker a fork of job.py"]


def test_what_a_compiler_starts_is_no_worker():
    write({"work.py": WORK})
    script = f"""
    import subprocess, sys
    exec("subprocess.run({COMMAND}, check=True)", globals() | {{"__name__": sys.argv[1]}})
    """
    assert report_of(script, "torch._inductor.cpu_vec_isa").workers == ()
    assert len(report_of(script, "server").workers) == 1


def test_a_worker_that_cannot_record_itself_is_seen_from_outside():
    # It waits until the report has it, however busy the machine is.
    worker = (
        "import ctypes, pathlib, time; ctypes.CDLL('./myext.so'); p = pathlib.Path('report.json')\n"
        "while not (p.exists() and 'myext' in p.read_text()): time.sleep(0.05)"
    )
    script = CHILD.format(repr([sys.executable, "-I", "-c", worker]))
    extension("a/myext.so", 2), extension("b/myext.so", 3)
    first, second = (report_of(script, folder=folder) for folder in "ab")
    [difference] = differences(first, second)
    assert difference.startswith("library myext, in the worker python")
    assert "worker-unseen" in codes(first)
