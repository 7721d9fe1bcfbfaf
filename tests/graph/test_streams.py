"""A capture on a raw stream, from start to replay, on the answers of a real driver."""

import pytest

from identity import CaptureError
from identity.graph import capture
from tests.graph.support import refusal


def test_a_graph_replays_until_its_memory_is_freed(recorded_driver):
    with capture(recorded_driver.stream) as graph:
        pass
    assert [finding.code for finding in graph.unbound] == ["graph-opaque-node"]
    assert {b.allocation.start for b in graph.bindings} == {recorded_driver.a, recorded_driver.b}
    graph.replay()
    recorded_driver.play("freed")
    assert "was released; 7 launches use it, first scale" in str(refusal(graph))
    del graph
    made = "cuGraphInstantiate", "cuGraphDestroy", "cuGraphLaunch"
    assert [call for call in recorded_driver.calls if call in made] == list(made)


@pytest.mark.parametrize(
    ("scenario", "message", "ended"),
    [
        ("empty", "is empty", ["cuStreamEndCapture", "cuGraphDestroy"]),
        ("broken", "was broken by a call", ["cuStreamEndCapture"]),
        ("unjoined", "the capture failed: .*UNJOINED", ["cuStreamEndCapture"]),
        ("default stream", "one that you created", []),
    ],
)
def test_a_capture_that_fails_is_ended_and_leaves_no_graph(
    scenario, message, ended, recorded_driver
):
    recorded_driver.play(scenario)
    stream = 0 if scenario == "default stream" else recorded_driver.stream
    with pytest.raises(CaptureError, match=message), capture(stream):
        pass
    wanted = "cuStreamEndCapture", "cuGraphInstantiate", "cuGraphDestroy"
    assert [call for call in recorded_driver.calls if call in wanted] == ended


def test_the_programs_own_error_comes_through_even_if_ending_fails_too(recorded_driver):
    recorded_driver.play("broken")
    with pytest.raises(ZeroDivisionError), capture(recorded_driver.stream) as graph:
        raise ZeroDivisionError
    with pytest.raises(CaptureError, match="holds no capture"):
        graph.replay()
