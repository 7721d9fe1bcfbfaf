"""`identity run --trace`, `diff` and `reproduce`, on scripts that know nothing of them."""

import json
import shutil
import time
from pathlib import Path

import pytest

from identity.audit import compare, document
from identity.audit.comparison import runs
from identity.records import replace
from identity.trace.divergence.causes.reasons import Runs
from identity.trace.model import Operation, Place, Source
from tests.trace.support import PLANTED, diff, identity, line_of, python, run_all

# It has no optimizer, whose import takes longer than all the rest.
SERVER = """
import os, signal, sys, torch
torch.manual_seed(0)
model, how = torch.nn.Linear(4, 4), sys.argv[1]
with open("pids", "a") as pids:
    print(os.getpid(), file=pids)
for step in range(10**9 if how == "endless" else 6):
    batch = torch.ones(4)
    if step == 3 and how != "same":
        batch = torch.tensor([1, 2, 3, float(os.getpid())])
    model(batch)
    if step == 4 and how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def cwd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "serve.py").write_text(SERVER)
    run_all(
        folder,
        {
            "same": ["--trace-ops", "3", "serve.py", "same"],
            "other": ["--trace", "serve.py", "other"],
        },
    )
    return folder


def test_diff_names_the_step_and_the_tensors(cwd):
    done = identity("diff", "same.json", "other.json", cwd=cwd)
    assert done.returncode == 1
    assert "The runs part at step 3.\n  The input of Linear differs.\n" in done.stdout
    found = diff(cwd, "same", "other")["divergence"]
    expected = {"step": 3, "tensors": ["input of Linear", "output of Linear"], "cause": "input"}
    assert (
        found.items() >= (expected | dict.fromkeys(["operation", "module", "file", "line"])).items()
    )


def test_a_report_finds_its_trace_when_both_are_moved_and_says_when_it_cannot(cwd, tmp_path):
    report = json.loads((cwd / "same.json").read_text())
    report["trace"] = f"/elsewhere/same.trace/{Path(report['trace']).name}"
    (tmp_path / "copy.json").write_text(json.dumps(report))
    done = identity("diff", "copy.json", cwd / "same.json", cwd=tmp_path)
    assert done.returncode == 2 and "put the folder same.trace beside it" in done.stdout
    shutil.copytree(cwd / "same.trace", tmp_path / "copy.trace")
    done = identity("diff", "copy.json", cwd / "same.json", cwd=tmp_path)
    assert done.returncode == 0 and "All 6 steps agree." in done.stdout


def test_a_killed_job_keeps_its_trace_which_replaces_the_last_runs(cwd):
    for how, status in ("same", 0), ("killed", -9):
        done = identity("run", "-o", "killed.json", "--trace", "serve.py", how, cwd=cwd)
        assert done.returncode == status
    deadline, (run,) = time.monotonic() + 60, (cwd / "killed.trace").iterdir()
    while run.name[:16] not in (cwd / "killed.json").read_text():  # The monitor writes it.
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert diff(cwd, "same", "killed")["divergence"]["step"] == 3


def test_reproduce_is_a_gate_that_runs_twice(cwd):
    (cwd / "pids").unlink()
    done = identity("reproduce", "serve.py", "same", cwd=cwd)
    assert (done.returncode, done.stdout) == (0, "All 6 steps agree.\n")
    assert done.stderr == "Run 1: tracing its steps\nRun 2: comparing its steps\n"
    assert len((cwd / "pids").read_text().split()) == 2


@pytest.mark.slow
def test_reproduce_stops_a_script_that_would_never_end(cwd):
    (cwd / "pids").unlink()
    done = identity("reproduce", "--json", "serve.py", "endless", cwd=cwd)
    found = json.loads(done.stdout)["divergence"]
    assert (done.returncode, found["step"], found["cause"], found["line"]) == (1, 3, "input", 11)
    assert not any(Path("/proc", pid).exists() for pid in (cwd / "pids").read_text().split())


def test_reproduce_against_a_run_with_operations_names_the_operation(cwd):
    done = identity("reproduce", "--against", "same.json", "serve.py", "other", cwd=cwd)
    assert done.returncode == 1
    assert done.stdout.startswith("The runs part at step 3.\n  aten.addmm in Linear, serve.py:11\n")


def test_against_a_run_without_them_it_says_how_to_get_them(cwd):
    done = identity("reproduce", "--against", "other.json", "serve.py", "same", cwd=cwd)
    assert done.returncode == 1
    assert "make other.json again with identity run --trace-ops 2,3." in done.stdout


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ValueError('no data')", "ValueError: no data"),
        ("print(1)", "has no step to compare"),
    ],
)
def test_reproduce_says_why_it_cannot_answer(tmp_path, source, message):
    (tmp_path / "script.py").write_text(source)
    done = identity("reproduce", "script.py", cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr


def test_wrong_steps_are_refused_before_the_script_runs(tmp_path):
    (tmp_path / "script.py").write_text("print('ran')")
    done = identity("run", "--trace-ops", "5-", "script.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and "7 or as 0,5-9" in done.stderr


@pytest.mark.slow
def test_a_compiled_model_stays_compiled_and_its_kernel_has_a_line(tmp_path):
    script = PLANTED, "cpu", "compiled"
    plain = python(*script, cwd=tmp_path)
    outputs = run_all(
        tmp_path, {plant: ["--trace-ops", "0-4", *script, plant] for plant in ("none", "setting")}
    )
    assert outputs["none"] == plain.stdout != ""
    found = diff(tmp_path, "none", "setting")["divergence"]
    assert found["operation"].startswith("cpp_fused")
    assert (found["step"], found["cause"], found["module"]) == (4, "setting", "mixer")
    assert found["line"] == line_of(PLANTED, "the jitter")


DYNAMO = """
import torch, identity.trace
from torch import nn
graphs = []
def backend(graph, inputs):
    graphs.append([node.name for node in graph.graph.nodes if node.op != "placeholder"])
    return graph.forward
class Descent(torch.optim.Optimizer):
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data.mul_(0.9)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
def whole(x):
    with torch.inference_mode():
        identity.trace.note("x", x + 1)
    return model(x).sum()
def train(x, optimizer):
    model(x).sum().backward()
    optimizer.step()
x = torch.ones(3)
for made in (model, whole, model.forward, model.__call__):
    torch.compile(made, backend=backend, fullgraph=made in (model, whole))(x)
for optimizer in torch.optim.Adam(model.parameters()), Descent(model.parameters(), {}):
    step = torch.compile(train, backend=backend)
    for _ in range(3):
        step(x, optimizer)
model.compile(backend=backend)
model(x)
print(graphs, model[0].weight.tolist())
"""


@pytest.mark.slow
def test_dynamo_makes_the_same_graphs_under_a_trace(tmp_path):
    (tmp_path / "script.py").write_text(DYNAMO)
    plain = python("script.py", cwd=tmp_path)
    assert plain.returncode == 0, plain.stderr
    outputs = run_all(
        tmp_path, {"a": ["--trace", "script.py"], "b": ["--trace-ops", "0-9", "script.py"]}
    )
    assert set(outputs.values()) == {plain.stdout}
    found = diff(tmp_path, "a", "b")
    assert (found["same"], found["steps_agreed"]) == (True, 6)
    assert found["notes"] == [
        "A note in compiled code is not taken: that could change its kernels."
    ]


def test_the_cause_is_joined_with_what_the_reports_show(cwd):
    def on_machine(digit):
        library = replace(report.runtime.libraries[0], name="libcublasLt", sha256=digit * 64)
        host = replace(report.runtime.host, cpu=(digit,))
        return replace(report, runtime=replace(report.runtime, libraries=(library,), host=host))

    report = document.read(cwd / "same.json")
    found = Runs(("a", "b"), runs.differences(compare(on_machine("0"), on_machine("1"))))
    product = Operation("aten.mm", Source.DISPATCHER, Place(), "", ["gemm"], None, [], {})
    assert found.behind(product) == "libcublasLt differs"
    assert found.behind(product._replace(name="aten.sum")) == ""
    assert found.behind(product._replace(kernels=["CPU, AVX2"])) == "the CPU differs"


def test_reproduce_can_stop_at_a_step_and_save_a_page(cwd):
    done = identity("reproduce", "--steps=3", "--html=a.html", "serve.py", "endless", cwd=cwd)
    assert (done.returncode, done.stdout) == (0, "The first 3 steps agree.\n")
    assert "The first 3 steps agree." in (cwd / "a.html").read_text()
