"""Under install(), with no `watch`: ordinary programs run in silence, and wrong ones are told."""

import importlib.util

import pytest

from tests.integrations.support import OBSERVED, PROGRAMS, finish, run, start


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scenario", "needs"),
    [
        ("batch_sizes", "peft"),
        ("pieces", "torch"),
        ("amp", "torch"),
        ("checkpointed", "torch"),
        ("lightning", "lightning"),
        ("ddp", "torch"),
        ("fsdp", "torch"),
    ],
)
def test_ordinary_work_gives_the_same_bits_with_no_warning(scenario, needs, tmp_path):
    if not importlib.util.find_spec(needs):
        pytest.skip(f"needs {needs}")
    program = PROGRAMS / "ordinary_work.py"
    plain = start(tmp_path / "plain", program, "", SCENARIO=scenario)
    installed, graphs = run(tmp_path / "installed", program, OBSERVED, SCENARIO=scenario)
    assert [installed] == finish(plain)
    assert installed[0] >= 4 and graphs


@pytest.mark.gpu
@pytest.mark.parametrize("strict", [False, True])
def test_a_learnt_change_warns_once_with_both_lines_or_raises_if_strict(strict, tmp_path):
    program = f"""
    import json, warnings, torch
    identity.install(strict={strict})
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Hardtanh()).cuda()
    model(x := torch.ones(8, 8).cuda())
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(x)
    model[1].max_val = 2.0
    torch.set_float32_matmul_precision("high")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            graph.replay(), graph.replay()
        except identity.StaleGraphError as error:
            caught.append(error)
    print(json.dumps([[type(each).__name__, str(each)] for each in caught]))
    print(json.dumps([finding.code for finding in identity.audit.report().findings]))
    """
    [[kind, message]], findings = run(tmp_path, program)
    assert kind == ("StaleGraphError" if strict else "WarningMessage")
    for part in (
        "model.1.max_val",
        "1.0 -> 2.0",
        "ieee -> tf32",
        *(f"program.py:{n})" for n in (7, 9, 10)),
    ):
        assert part in message
    assert ("graph-dependency-changed" in findings) != strict


@pytest.mark.gpu
def test_compiled_code_is_not_stopped_by_what_is_watched_and_has_the_users_place(tmp_path):
    program = """
    import json, torch
    model, other = (torch.nn.Linear(8, 8).cuda() for _ in range(2))
    optimizer = torch.optim.SGD(other.parameters(), 0.1)
    identity.install(watch=[model, other, optimizer], strict=True)
    compiled, x = torch.compile(other, mode="reduce-overhead"), torch.ones(8, 8).cuda()
    for step in range(6):
        model.train(step % 2 == 0)
        optimizer.zero_grad()
        compiled(x).sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2
    print(json.dumps([guard.place.rpartition("/")[2] for guard in identity.graph.live()]))
    """
    assert run(tmp_path, program) == [["program.py:11"] * 2]


@pytest.mark.slow
def test_hearing_of_assignments_changes_nothing_for_torch_compile(tmp_path):
    pytest.importorskip("torch")
    program = """
    import json, torch
    class Keeping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))
        def forward(self, x):
            self.last, self.total = x + 1, self.total + x
            return self.last * self.total
    model, graphs = Keeping(), []
    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    print(json.dumps([[compiled(torch.ones(2)).tolist() for _ in range(3)], graphs]))
    """
    plain = start(tmp_path / "plain", program, "")
    assert run(tmp_path / "installed", program) == finish(plain)
