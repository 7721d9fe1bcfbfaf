"""What only a GPU has: launches that pass no dispatcher, captures, streams and profilers."""

import pytest
import torch
from torch import nn

import identity
from identity.trace.model import End, Kind
from tests.trace.support import ALL, line_of, outcome_of, steps_of, trace

pytestmark = pytest.mark.gpu


def layer():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).cuda()


def test_another_librarys_kernel_that_writes_is_named(tmp_path):
    cupy = pytest.importorskip("cupy")
    poke = cupy.RawKernel('extern "C" __global__ void poke(float* x, float v) { *x = v; }', "poke")

    def program(other):
        x = layer()(torch.ones(4, 64, device="cuda")).detach()
        poke((1,), (1,), (x.data_ptr(), cupy.float32(other)))  # the poke
        identity.trace.note("result", x.exp())

    found = outcome_of(tmp_path, program, operations=ALL).divergence
    assert (found.cause, found.operation) == ("unseen-write", "aten.exp")
    assert f"poke, test_launches.py:{line_of(__file__, 'the poke')}" in found.explanation[1]


def test_another_kernel_of_cublas_is_named(tmp_path):
    """cuBLAS chooses by how its operands are aligned."""

    def program(other):
        torch.manual_seed(0)
        values = torch.randn(64 * 8192, device="cuda", dtype=torch.half)
        moved = torch.zeros(len(values) + 8, device="cuda", dtype=torch.half)
        x = moved[int(other) :][: len(values)].copy_(values).view(64, 8192)
        nn.Linear(8192, 64, bias=False, device="cuda", dtype=torch.half)(x)

    found = outcome_of(tmp_path, program, operations=ALL).divergence
    assert (found.cause, found.operation) == ("kernel", "aten.mm")
    assert found.explanation[0] == "Same inputs, another kernel."


def captured(model, x):
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        model(x)
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    return graph, y


def test_each_replay_is_a_step_with_its_own_values_though_the_host_runs_ahead(tmp_path):
    outputs = []

    def program():
        model, x = layer(), torch.zeros(4, 64, device="cuda")
        graph, y = captured(model, x)
        torch.cuda._sleep(10**8)
        for step in range(3000):
            x.fill_(step)
            graph.replay()
            outputs.append(y.clone())

    steps = [step for step in steps_of(tmp_path, program) if step.end == End.MODEL]
    found = [value for step in steps for row, value in step.items() if row.key.kind == Kind.OUTPUT]
    assert found[1:] == list(map(identity.trace.fingerprint, outputs))


def test_our_kernel_is_in_no_record_of_a_graph_or_of_an_eager_run(tmp_path):
    def program():
        model, x = layer(), torch.zeros(4, 64, device="cuda")
        graph, _ = captured(model, x)
        with torch.no_grad(), identity.graph.eager() as eager:
            model(x)
        seen.append((graph.guard.launches, eager.kernels))

    seen = []
    identity.install()
    try:
        program()
        trace(tmp_path, program)
        trace(tmp_path, program, operations=ALL)
    finally:
        identity.uninstall()
    assert seen[0] == seen[1] == seen[2]


def test_graphed_callables_are_seen_into(tmp_path):
    def program(other):
        x = torch.ones(4, 64, device="cuda")
        model = torch.cuda.make_graphed_callables(layer(), (x,))
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(4):
            if other and step == 2:
                model[2].bias.data.add_(1)
            model(x).square().sum().backward()
            optimizer.step()

    found = outcome_of(tmp_path, program, operations=[(2, 2)]).divergence
    assert (found.step, found.cause, found.operation) == (2, "program", "aten.add_")


def test_a_trace_never_waits_for_the_gpu(tmp_path):
    def program():
        model, x = layer(), torch.zeros(4, 64, device="cuda")
        for step in range(4):
            if step == 2:
                torch.cuda._sleep(10**9)
            model(x)
        assert not torch.cuda.current_stream().query()

    assert len(steps_of(tmp_path, program, operations=ALL)) == 5


def test_a_profiler_still_sees_kernels_after_the_traced_steps(tmp_path):
    def program():
        model, x = layer(), torch.zeros(4, 64, device="cuda")
        model(x)
        with torch.profiler.profile(acc_events=True) as profile:
            for _ in range(3):
                model(x)
            torch.cuda.synchronize()
        assert any("gemm" in event.name for event in profile.events())

    steps = steps_of(tmp_path, program, operations=[(0, 0), (2, 2)])
    assert "Which kernels ran was not seen: a profiler is running." in steps[2].gaps
