"""On a GPU: what a PyTorch capture records, watches and refuses."""

import copy
import gc
import logging

import pytest

import identity
from identity import CaptureError, IdentityWarning, PolicyError, policies
from identity.errors import InputError
from identity.graph import LaunchSet
from identity.graph.recording.options import Options
from identity.libraries import Binary
from identity.runtime import registry
from tests.graph.support import causes, kernels, refusal, training
from tests.support import finish, start

torch = pytest.importorskip("torch")
from identity.graph import torch as guarded  # noqa: E402
from identity.graph.recapture import Graphed  # noqa: E402
from identity.graph.torch import capture  # noqa: E402

pytestmark = pytest.mark.gpu


@pytest.fixture
def x():
    return torch.ones(256, device="cuda")


def captured(**settings):
    model, optimizer, step = training(**settings)
    with capture(watch=[model, optimizer]) as graph:
        step()
    graph.replay()
    return model, optimizer, graph, step


def test_a_replaced_weight_is_refused_though_the_old_one_lives():
    model, _, graph, _step = captured()
    weight = model["encoder"].layers[1].linear1.weight
    old = weight.data
    weight.data = old.clone()
    error = refusal(graph)
    assert "encoder.layers.1.linear1.weight  was replaced; " in str(error)
    assert "copy_()" in str(error)
    weight.data = old
    graph.replay()


def test_assigning_a_state_dict_is_refused_and_copying_one_is_not():
    model, _optimizer, graph, _step = captured()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    graph.replay()
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert causes(graph) == dict.fromkeys(model.state_dict(), "tensor")


def test_reloaded_optimizer_state_is_refused_though_the_old_one_lives():
    _model, optimizer, graph, _step = captured()
    old = optimizer.state_dict()
    optimizer.load_state_dict(copy.deepcopy(old))
    assert causes(graph)["optimizer exp_avg of encoder.layers.0.linear1.weight"] == "tensor"


def test_a_float_learning_rate_is_baked_in_and_a_tensor_is_not():
    _model, optimizer, graph, _step = captured()
    optimizer.param_groups[0]["lr"] = 0.0005
    assert "optimizer lr (group 0)  0.001 -> 0.0005; a float is baked in" in str(refusal(graph))
    _model, optimizer, graph, _step = captured(lr=torch.tensor(1e-3, device="cuda"))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer._opt_called = True
    scheduler.step()
    graph.replay()
    assert optimizer.param_groups[0]["lr"].item() == pytest.approx(0.0005)


def test_eval_mode_is_refused_until_it_is_undone():
    model, _optimizer, graph, _step = captured()
    model.eval()
    assert [str(change) for change in graph.changes()] == ["ModuleDict mode 'train' -> 'eval'"]
    model.train()
    graph.replay()


def test_watched_values_and_functions_are_refused_when_they_change(x):
    settings, shift = {"scale": 2.0}, 1
    with capture(watch={"settings": settings, "shift": lambda: shift}) as graph:
        x * settings["scale"] + shift
    settings["scale"], shift = 3.0, 2
    assert causes(graph) == {"settings['scale']": "value", "shift": "value"}


def test_tf32_is_refused_until_it_is_restored_unless_policies_are_off(x):
    square = x.view(16, 16)
    square @ square
    with capture() as graph:
        square @ square
    with capture(policies=False) as lenient:
        square @ square
    with capture() as unaffected:
        x * 2
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert "policy torch  matmul_precision: ieee -> tf32" in str(refusal(graph))
        lenient.replay()
        unaffected.replay()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    graph.replay()


def test_a_policy_for_the_device_is_refused_when_it_changes(x):
    @identity.record("test.dispatch")
    class Dispatch:
        revision: int
        split_above: int

    policies.declare("gemm", lambda device: Dispatch(1, 8 * device.multiprocessors))
    count = torch.cuda.get_device_properties().multi_processor_count
    assert policies.get("gemm").split_above == 8 * count
    with capture() as graph:
        x * 2
    policies.declare("gemm", lambda device: Dispatch(2, 8 * device.multiprocessors))
    assert str(refusal(graph).changes[0]) == "policy gemm revision: 1 -> 2"


def test_a_route_enters_the_digest_and_a_contract_can_refuse_it(x):
    fill = kernels()["fill<float>"]

    def routed(contract):
        with capture() as graph:
            route = policies.Route("fill", contract, [x.dtype], x.shape, x.stride())
            fill(x, 1.0, grid=1, block=256, route=route)
        return graph

    fast, exact = routed("tf32"), routed("exact-fma")
    assert fast.launches.digest != exact.launches.digest
    assert exact.launches.kernels[0].route.dtypes == ("float32",)
    policies.declare("numerics", policies.Contracts(["exact-fma"]))
    with pytest.raises(PolicyError, match="fill has the contract 'tf32'"):
        routed("tf32")
    routed("exact-fma").replay()
    exact.replay()
    assert causes(fast) == {"a launch": "policy"}


def test_a_pinned_stream_is_required(x):
    stream = torch.cuda.Stream()
    with capture(stream=stream, pin_stream=True) as graph:
        x * 2
    assert causes(graph) == {"the stream": "stream"}
    with torch.cuda.stream(stream):
        graph.replay()


def test_on_stale_can_warn_or_call_back_and_the_replay_goes_ahead(x):
    settings, errors = {"on": 1}, []
    with capture(watch=[settings], on_stale="warn") as warning:
        x.add_(1)
    with capture(watch=[settings], on_stale=errors.append) as calling:
        x.add_(1)
    settings["on"] = 2
    with pytest.warns(IdentityWarning, match="1 -> 2"):
        warning.replay()
    warning.replay()
    calling.replay()
    assert (x[0].item(), len(errors)) == (4, 1)


def test_capture_stands_where_torch_cuda_graph_does(x):
    graph, source = torch.cuda.CUDAGraph(), x.clone()
    with capture(graph, None, torch.cuda.Stream(), capture_error_mode="thread_local"):
        out = source * 2
    with capture(torch.cuda.CUDAGraph(keep_graph=True), pool=graph.pool()) as second:
        final = out + 1
    graph.replay()
    second.replay()
    assert final[0].item() == 3
    del source
    assert causes(graph) == {"source": "memory"}
    graph.reset()
    with pytest.raises(CaptureError, match="holds no capture"):
        graph.replay()


def test_a_subclass_keeps_its_own_replay(x):
    class Repeating(torch.cuda.CUDAGraph):
        def replay(self, times=1):
            for _ in range(times):
                super().replay()
            return times

    source = x.clone()
    with capture(Repeating()) as graph:
        x.add_(source)
    assert (graph.replay(times=3), x[0].item()) == (3, 4)
    del source
    assert causes(graph) == {"source": "memory"}


def test_a_plain_graph_can_be_guarded_from_outside(x, monkeypatch):
    library = Binary("libtorch_cuda.so", "ab" * 32)
    monkeypatch.setattr(registry, "_loaded", {})
    monkeypatch.setattr(registry, "search", lambda symbols: dict.fromkeys(symbols, library))
    graph, source = torch.cuda.CUDAGraph(), x.clone()
    with torch.cuda.stream(torch.cuda.Stream()):
        recording = guarded.begin(Options())
        graph.capture_begin()
        source * 2
        recording.read()
        graph.capture_end()
        guard = guarded.finish(recording, graph)
    assert guard in identity.graph.live()
    assert (guard.changes(), guard.launches.kernels[0].code) == ((), library)
    del source
    assert guard.changes()[0].subject == "source"


def forks_and_never_joins(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (lambda x: None, CaptureError),
        (lambda x: (x * 2, 1 / 0), ZeroDivisionError),
        (lambda x: (x * 2).sum().item(), RuntimeError),
        (forks_and_never_joins, CaptureError),
    ],
    ids=["empty", "exception", "synchronises", "unjoined"],
)
def test_a_failed_capture_is_an_error_and_the_next_one_works(body, error, x):
    stream = torch.cuda.current_stream()
    with pytest.raises(error), capture() as failed:
        body(x)
    with pytest.raises(CaptureError):
        failed.replay()
    assert torch.cuda.current_stream() == stream
    assert torch.rand(1, device="cuda").item() < 1
    with capture() as graph:
        out = x * 2
    graph.replay()
    assert out[0].item() == 2


def test_the_digest_is_the_same_in_another_process(workdir):
    script = """
        import torch
        from identity.graph.torch import capture
        from tests.graph.support import training
        shift = [torch.ones(1 << n, device="cuda") for n in range(int(sys.argv[1]))]
        model, optimizer, step = training(dropout=0.1)
        for amp in (False, True):
            with torch.autocast("cuda", torch.bfloat16, amp, cache_enabled=False):
                step()
                with capture() as graph:
                    step()
            graph.launches.save(f"{sys.argv[1]}-{amp}.json")
    """
    for process in [start(script, 0), start(script, 25)]:
        finish(process)
    plain, amp = ([LaunchSet.load(f"{n}-{on}.json") for n in (0, 25)] for on in (False, True))
    for first, second in (plain, amp):
        assert first.diff(second) == ()
        assert first.digest == second.digest
    assert plain[0].digest != amp[0].digest


def test_a_capture_can_be_required_to_match_a_saved_one(x, workdir):
    fill = kernels()["fill<float>"]
    with capture() as graph:
        fill(x, 1.0, grid=1, block=256)
    graph.launches.save("step.json")
    with capture(expect="step.json"):
        fill(x, 1.0, grid=1, block=256)
    with pytest.raises(CaptureError, match=r"value: 1.0 -> 2.0"), capture(expect="step.json"):
        fill(x, 2.0, grid=1, block=256)


def test_a_training_step_matches_its_eager_run():
    _model, _optimizer, step = training()
    with identity.graph.eager() as manifest:
        step()
    with capture(expect=manifest) as graph:
        step()
    assert len(manifest.kernels) == len(graph.launches.kernels) > 50


def test_a_kernel_that_escapes_to_another_stream_is_found(x):
    fill, side = kernels()["fill<float>"], torch.cuda.Stream()

    def step():
        x.mul_(2)
        fill(x, 1.0, grid=1, block=256, stream=side)

    with identity.graph.eager() as manifest:
        step()
    with pytest.raises(CaptureError, match=r"fill<float>.* ran eagerly"), capture(expect=manifest):
        step()


def test_a_different_choice_of_kernel_under_capture_is_found(x):
    def step():
        return x.sin() if torch.cuda.is_current_stream_capturing() else x.cos()

    with identity.graph.eager() as manifest:
        step()
    with pytest.raises(CaptureError, match=r"did not run eagerly"), capture(expect=manifest):
        step()


def test_recapturing_trains_to_the_same_losses_and_logs_why(caplog):
    def losses(wrap):
        model, optimizer, step = training()
        step, found = wrap(step, watch=[model, optimizer]), []
        for number in range(24):
            if number == 8:
                optimizer.param_groups[0]["lr"] /= 2
            found.append(step(torch.randn(4 if number < 16 else 2, 16, 64, device="cuda")))
        return torch.stack(found).tolist(), step

    with caplog.at_level(logging.WARNING, "identity.graph"):
        (plain, _), (graphed, step) = losses(lambda step, watch: step), losses(Graphed)
    assert graphed == plain
    assert step.captures == 3
    assert "optimizer lr (group 0) 0.001 -> 0.0005" in caplog.messages[0]
    assert "argument [0]" in caplog.messages[1]


def test_recapturing_is_bounded_and_results_stay_right(x):
    step = Graphed(lambda x, by: x.mul_(by) + 1, warmup=1, max_recaptures=2, window=100)
    with pytest.warns(IdentityWarning, match="more than 2 times"):
        for by in range(10):
            for _ in range(3):
                given = x.clone()
                assert (step(given, by)[0].item(), given[0].item()) == (by + 1, by)
    assert step.captures == 3
    with pytest.raises(InputError, match="must be on the GPU"):
        step(x.cpu(), 1)


def test_arguments_are_captured_only_after_an_eager_step_with_their_like(x):
    seen = []

    def step(x):
        seen.append((len(x), torch.cuda.is_current_stream_capturing()))
        return x + 1

    graphed = Graphed(step, warmup=1)
    for size in (8, 4, 4, 4):
        graphed(x[:size])
    assert seen == [(8, False), (4, False), (4, True)]


@torch.no_grad()
def test_another_model_as_an_argument_is_not_given_the_first_ones_graph(x):
    graphed = Graphed(lambda model, x: model(x), warmup=1)
    for model in [torch.nn.PReLU(init=slope).cuda() for slope in (0.5, 0.25)]:
        for _ in range(3):
            assert graphed(model, -x).equal(model(-x))
    assert graphed.captures == 2


def test_an_argument_that_only_compares_equal_is_captured_again(x):
    graphed, counts = Graphed(lambda x, by: x * by, warmup=1), x.int()
    for by in 2, 2.0, 0.0, -0.0:
        for _ in range(3):
            result, plain = graphed(counts, by), counts * by
            assert (result.dtype, result.signbit().tolist()) == (
                plain.dtype,
                plain.signbit().tolist(),
            )
    assert graphed.captures == 4


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_dead_graph_is_not_collected_during_a_capture(is_installed, x, request):
    if is_installed:
        identity.install()
        request.addfinalizer(identity.uninstall)
    gc.collect()
    cycle = [torch.cuda.CUDAGraph()]
    cycle.append(cycle)
    with torch.cuda.graph(cycle[0]):
        x * 2
    graph = torch.cuda.CUDAGraph()
    with (torch.cuda.graph if is_installed else capture)(graph):
        y = x * 3
        del cycle
        assert len([[] for _ in range(1_000_000)])  # This many would start a full collection.
    graph.replay()
    assert y[0].item() == 3 and gc.isenabled()
