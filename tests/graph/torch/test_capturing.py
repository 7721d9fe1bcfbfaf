"""What PyTorch's `capture` decides, above all when something fails. These need no GPU."""

import gc

import pytest

from identity import CaptureError, InputError, PolicyError, policies, record
from tests.graph.support import causes

torch = pytest.importorskip("torch")
from identity.graph.torch import Graph, calls, capture  # noqa: E402
from tests.graph.torch.simulator import Graph as Simulated  # noqa: E402


def test_a_replay_is_checked_first_and_a_reset_ends_that(simulator):
    x, settings = torch.ones(2), {"step": 1}
    with capture(watch=[settings]) as graph:
        x.add_(settings["step"])
        assert not gc.isenabled()
    graph.replay()
    settings["step"] = 2
    assert list(causes(graph).values()) == ["value"]
    assert (x.tolist(), simulator.events, gc.isenabled()) == ([2, 2], ["begin", "end"], True)
    graph.reset()
    with pytest.raises(CaptureError, match="holds no capture"):
        graph.replay()


def test_a_given_graph_keeps_its_own_class_and_pytorch_gets_its_own_keywords(simulator):
    given = calls.new_graph()
    for _ in range(2):
        with capture(given, on_stale="warn", enable_annotations=True) as graph:
            pass
    assert graph is given
    assert type(graph).__bases__ == (Graph, Simulated)
    assert (graph.guard.on_stale, simulator.keywords) == ("warn", {"enable_annotations": True})


def test_a_pinned_stream_is_the_one_that_was_captured(simulator):
    with capture(pin_stream=True) as graph:
        pass
    graph.replay()
    simulator.stream.cuda_stream += 1
    assert causes(graph) == {"the stream": "stream"}


@pytest.mark.parametrize(
    ("failing", "scenario", "error", "message", "events", "resets"),
    [
        ("begin", "whole", None, "could not begin: begin went wrong", "begin undo_begin", 0),
        ("end", "whole", None, "failed: end went wrong$", "begin end undo_end", 1),
        ("end", "broken", None, "was broken by a call", "begin end undo_end", 1),
        ("end", "whole", KeyboardInterrupt, "own", "begin end undo_end", 1),
        (None, "whole", ZeroDivisionError, "own", "begin end", 1),
        (None, "empty", None, "is empty", "begin end", 1),
    ],
)
def test_a_failure_is_undone_and_the_first_error_is_raised(
    failing, scenario, error, message, events, resets, simulator, recorded_driver
):
    simulator.failing, graph = failing, calls.new_graph()
    recorded_driver.play(scenario)
    with pytest.raises(error or CaptureError, match=message), capture(graph):
        if error:
            raise error("the program's own")
    assert (simulator.events, graph.resets, gc.isenabled()) == (events.split(), resets, True)
    with pytest.raises(CaptureError, match="holds no capture"):
        graph.replay()


def test_a_graph_that_a_policy_refuses_cannot_be_replayed(simulator):
    @record("test.nothing")
    class Nothing:
        revision: int = 1

        def refusal(self, candidate):
            return "nothing is allowed"

    policies.declare("nothing", Nothing())
    with pytest.raises(PolicyError, match="refuses to capture scale"), capture() as graph:
        pass
    assert graph.resets == 1


def test_a_model_in_the_graphs_place_or_a_missing_gpu_is_named(simulator, monkeypatch):
    with pytest.raises(InputError, match="not a Linear; did you mean watch="):
        capture(torch.nn.Linear(1, 1))
    monkeypatch.setattr(calls, "is_available", lambda: False)
    with pytest.raises(CaptureError, match="needs a GPU"):
        capture()
