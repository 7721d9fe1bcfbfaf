import os
import re
import signal
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

import pytest

from identity import audit
from tests.support import REPO, write

RUN = ["-m", "identity", "run"]
ELSEWHERE = [str(REPO), os.environ.get("PYTHONPATH", str(REPO))]  # The working directory is not.
# A job that a shell starts in the background inherits SIGINT as ignored.
INTERRUPT = "from signal import *; signal(SIGINT, default_int_handler); raise_signal(SIGINT)"
SHOW = """
import json, os, signal, sys
main = sys.modules["__main__"]
print(sys.argv, sys.path, __name__, main.__dict__ is globals(), sorted(vars(main)))
print(globals().get("__file__"), main.__spec__ and main.__spec__.name, sys.flags, sys.warnoptions)
print(list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE))))
print(sys._getframe().f_back and sys._getframe().f_back.f_code.co_name, sys.stdout.write_through)
"""


@pytest.fixture(autouse=True)
def importable(workdir, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(REPO), os.environ.get("PYTHONPATH", ".")])
    )


def python(*arguments, input="", **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    done = subprocess.run(command, env=environment, input=input, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ([], ["sub/show.py", "-o", "x", "--help", "--", "a b"]),
        (["-u", "-O", "-W", "error"], ["sub/show.py"]),
        ([], ["-m", "sub.show", "-m"]),
        ([], ["sub"]),
        ([], ["-", "a"]),
    ],
)
def test_the_script_sees_what_plain_python_shows_it(options, arguments):
    write({"sub/show.py": SHOW, "sub/__main__.py": SHOW})
    plain = python(*options, *arguments, input=SHOW)
    assert plain[0] == 0
    assert python(*options, *RUN, "-o", "report.json", *arguments, input=SHOW) == plain


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("import sys; sys.exit(7)", 7),
        ("raise SystemExit('enough')", 1),
        ("def f(): open('missing')\nf()", 1),
        ("import warnings; warnings.warn('careful')", 0),
        ("def (", 1),
        (INTERRUPT, -signal.SIGINT),
    ],
)
def test_it_ends_as_under_plain_python_and_leaves_a_report(script, status):
    write({"job.py": script})
    plain = python("job.py")
    assert plain[0] == status
    assert python(*RUN, "-o", "report.json", "job.py") == plain
    assert audit.read("report.json").runtime.live is not None


def test_a_signal_reaches_the_script_itself():
    write({"job.py": "import os, sys; print(os.getpid(), flush=True); sys.stdin.read()"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *RUN, "job.py"], **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_the_report_is_of_the_end_of_the_run_wherever_the_script_has_gone():
    write({"sub/job.py": "import os; os.chdir('sub'); os.environ['NVIDIA_TF32_OVERRIDE'] = '0'"})
    status, _, errors = python(*RUN, "sub/job.py")
    assert (status, errors) == (
        0,
        f"identity: the report is in {Path.cwd()}/identity-report.json\n",
    )
    assert audit.read("identity-report.json").runtime.environment["NVIDIA_TF32_OVERRIDE"] == "0"


def test_children_are_covered_and_the_sites_own_hook_still_runs():
    script = """
    import os, subprocess, sys
    import identity.integrations
    print(identity.integrations.installation.options, sys.modules["sitecustomize"].MINE, flush=True)
    if len(sys.argv) == 1:
        subprocess.run([sys.executable, __file__, "child"], check=True)
    """
    write({"job.py": textwrap.dedent(script), "site/sitecustomize.py": "MINE = 1"})
    path = os.pathsep.join(["site", os.environ["PYTHONPATH"]])
    output = python(*RUN, "--on-stale", "warn", "job.py", PYTHONPATH=path)[1]
    assert output.splitlines() == ["{'on_stale': 'warn'} 1"] * 2


@pytest.mark.parametrize(
    ("flags", "options"),
    [([], {}), (["--policies"], {"policies": True}), (["--no-policies"], {"policies": False})],
)
def test_policies_are_set_in_every_process_only_if_asked(flags, options):
    script = """
    import subprocess, sys
    from identity.integrations import installation
    print(installation.options, flush=True)
    if len(sys.argv) == 1:
        subprocess.run([sys.executable, __file__, "child"], check=True)
    """
    write({"job.py": textwrap.dedent(script)})
    assert python(*RUN, *flags, "job.py")[1].splitlines() == [str(options)] * 2


def test_the_guard_is_not_imported_at_the_start_unless_an_option_needs_it():
    write({"job.py": "import sys; print('identity.graph.guard.watching' in sys.modules)"})
    assert python(*RUN, "job.py")[1] == "False\n"


# There is no GPU to capture on, so the script asks for the watched names as a capture would.
SITE = """
import builtins
from identity import installing
from identity.graph.guard import watching
watching.Deferred = lambda resolve: resolve
installing.install = lambda watch, **_: setattr(builtins, "capture", watch)
"""


def watching(names, script):
    """The lines that the script prints, and the names that were warned of."""
    write({"job.py": textwrap.dedent(script), "site/sitecustomize.py": SITE})
    path = os.pathsep.join(["site", os.environ["PYTHONPATH"]])
    flags = [f"--watch={name}" for name in names.split()]
    status, output, errors = python(*RUN, *flags, "job.py", PYTHONPATH=path)
    assert status == 0, errors
    return output.splitlines(), re.findall(r"IdentityWarning: --watch (\S+) watched no", errors)


def test_a_watched_name_is_looked_up_at_each_capture_and_its_module_is_not_imported():
    write({"pkg/state.py": "print('imported')\nclass Model: ...\nmodel = Model()"})
    script = """
    print(list(capture()))
    table = {}
    import pkg.state
    found = capture()
    print(found["table"] is table, found["pkg.state:model"] is pkg.state.model)
    table = {}
    print(capture()["table"] is table)
    """
    assert watching("table pkg.state:model", script) == (
        ["[]", "imported", "True True", "True"],
        [],
    )


def test_a_plain_value_is_read_through_its_whole_name_at_each_replay():
    script = """
    from argparse import Namespace
    from pathlib import Path
    args, shape, folder, kind, gone = Namespace(scale=1.0), (1, 2), Path("a"), list, None
    readers = capture().values()
    args, shape, folder, kind = Namespace(scale=2.0), (3,), "b", dict
    del gone
    print([read() for read in readers])
    """
    assert watching("args.scale shape folder kind gone", script) == (
        ["[2.0, (3,), 'b', <class 'dict'>, undefined]"],
        [],
    )


def test_a_name_that_no_capture_found_is_warned_of_once():
    script = """
    import os
    class Trainer:
        model = property(lambda self: 1 / 0)
    trainer, early = Trainer(), 1
    capture()
    del early
    capture()
    late = 1
    if os.fork():
        os.wait()
    """
    warned = watching("early late trainer.model absent:model", script)[1]
    assert warned == ["late", "trainer.model", "absent:model"]


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_a_worker_watches_its_own_globals_and_a_parent_with_no_capture_is_silent(method):
    script = f"""
    import multiprocessing
    scale = 1
    def work():
        global model, scale
        model = []
        found = capture()
        scale = 2
        print(found["model"] is model, found["scale"]())
    if __name__ == "__main__":
        multiprocessing.get_context({method!r}).Process(target=work).start()
    """
    assert watching("model scale typo", script) == (["True 2"], ["typo"])


@pytest.mark.gpu
def test_a_change_to_a_watched_name_stops_a_replay():
    script = """
    import torch
    scale, graph, x = 2.0, torch.cuda.CUDAGraph(), torch.ones(3, device="cuda")
    with torch.cuda.graph(graph):
        x.mul_(scale)
    graph.replay()
    print(x[0].item())
    scale = 3.0
    graph.replay()
    """
    write({"job.py": textwrap.dedent(script)})
    status, output, errors = python(*RUN, "--watch", "scale", "job.py")
    assert (status, output) == (1, "2.0\n")
    assert re.search(r"StaleGraphError.*scale +2.0 -> 3.0", errors, re.DOTALL)


def test_each_rank_of_torchrun_writes_its_own_report():
    pytest.importorskip("torch")
    write({"job.py": ""})
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    status, _, errors = python(*torchrun, "--local-addr=127.0.0.1", *RUN, "-o", "r.json", "job.py")
    assert status == 0, errors
    assert sorted(map(str, Path().glob("*.json"))) == ["r.rank0.json", "r.rank1.json"]
    assert audit.read("r.rank0.json").pid != audit.read("r.rank1.json").pid


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*RUN, "missing.py"], "no such file"),
        ([*RUN, "-o", "job.py", "job.py"], "is also an input"),
        ([*RUN, "-o", "missing/report.json", "job.py"], "no folder"),
        ([*RUN, "-o", ".", "job.py"], "is a directory"),
        ([*RUN, "--watch", "job.py:model", "job.py"], "names a file; write model"),
        *(
            ([*RUN, "--watch", name, "job.py"], f"--watch {name!r} is not a name")
            for name in ("", "a b", "layers[0]", "a..b", ":a", "a:", "a:b:c")
        ),
    ],
)
def test_what_cannot_work_is_refused_before_the_script_runs(arguments, cause):
    write({"job.py": "print('ran')"})
    status, output, errors = python(*arguments)
    assert (status, output) == (2, "")
    assert cause in errors


def test_a_report_that_cannot_be_written_leaves_the_status_alone():
    write({"out/x": "", "job.py": "import shutil; shutil.rmtree('out'); raise SystemExit(3)"})
    status, _, errors = python(*RUN, "-o", "out/report.json", "job.py")
    assert status == 3
    assert "report.json was not written" in errors


@pytest.mark.gpu
def test_the_report_has_the_graphs_and_kernels_that_ran_and_a_stale_graph_ends_the_script():
    pytest.importorskip("cupy")
    script = """
    import cupy, torch
    def finished():
        graph, x = torch.cuda.CUDAGraph(), torch.ones(3, device="cuda")
        with torch.cuda.graph(graph):
            x.mul_(2)
    finished()
    cupy.arange(3)
    graph, weight = torch.cuda.CUDAGraph(), torch.ones(3, device="cuda")
    with torch.cuda.graph(graph):
        weight.add_(1)
    del weight
    graph.replay()
    """
    write({"job.py": textwrap.dedent(script)})
    status, _, errors = python(*RUN, "-o", "report.json", "job.py")
    assert status == 1
    assert "StaleGraphError" in errors
    live = audit.read("report.json").runtime.live
    assert [Path(graph.place).name for graph in live.graphs] == ["job.py:5", "job.py:10"]
    assert [artifact.name[:11] for artifact in live.artifacts] == ["cupy_arange"]


OWN_MODULES = """
import multiprocessing, attrs, click, cuda, platform
from msgpack import exceptions

def names(_=None):
    return [module.OWNER for module in (attrs, click, cuda, platform, exceptions)]

if __name__ == "__main__":
    import identity
    assert identity.compile("__global__ void k() {}", arch="sm_90").origin == "compiled"
    import attrs, cuda, platform
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*names(), *pool.apply(names))
"""


@pytest.mark.skipif(version("cuda-bindings") < "13", reason="it imports cuda as Python starts")
@pytest.mark.parametrize("first", [[], ["."]])
def test_the_script_imports_its_own_modules_and_we_import_ours(first):
    files = ["attrs", "click", "cuda", "platform", "msgpack/__init__", "msgpack/exceptions"]
    write({f"{name}.py": "OWNER = 'script'" for name in files} | {"job.py": OWN_MODULES})
    printed = python(*RUN, "-o", "r.json", "job.py", PYTHONPATH=os.pathsep.join(first + ELSEWHERE))
    assert printed == (0, " ".join(10 * ["script"]) + "\n", "")
    assert "platform" in [module.name for module in audit.read("r.json").runtime.live.modules]


def test_a_script_may_have_a_module_of_our_own_name():
    write({"app/identity.py": "OWNER = 'script'", "app/job.py": "import identity as i; i.OWNER"})
    assert python(*RUN, "-o", "r.json", "app/job.py") == (0, "", "")
    assert not audit.read("r.json").has_errors


LAUNCHER = """
import subprocess, sys
subprocess.run([sys.executable, "app/job.py", "--multiprocessing-distributed"])
"""


def test_a_child_goes_by_its_own_folder_whatever_its_arguments():
    write({"launch.py": LAUNCHER, "cuda.py": "", "app/platform.py": "OWNER = 1"})
    write({"app/job.py": "import platform; print(platform.OWNER)"})
    printed = python(*RUN, "-o", "r.json", "launch.py", PYTHONPATH=str(REPO))
    assert printed == (0, "1\n", "")


def test_an_earlier_runs_report_does_not_outlast_a_failure_to_write_this_ones():
    job = "import os; os.environ['IDENTITY_CACHE_SIZE'] = 'large'"
    write({"job.py": job, "r.json": "{}"})
    status, _, errors = python(*RUN, "-o", "r.json", "job.py")
    assert status == 0 and "r.json was not written: IDENTITY_CACHE_SIZE is 'large'" in errors
    assert not Path("r.json").exists() or audit.read("r.json")
