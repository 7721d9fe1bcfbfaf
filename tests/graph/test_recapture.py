"""`Graphed` gives what its function gives, whatever the calls are. These need no GPU."""

import logging
import random
from collections import defaultdict

import pytest

from identity import CaptureError, IdentityWarning, InputError

torch = pytest.importorskip("torch")
from identity.graph.recapture import Graphed  # noqa: E402

pytestmark = pytest.mark.usefixtures("simulator")


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.numpy().tobytes()


def test_any_sequence_of_calls_gives_the_bits_and_the_updates_of_plain_calls():
    def run(wrap):
        chance, total, settings, seen = random.Random(0), torch.zeros(()), {"shift": 1}, []

        def step(x, count, by):
            count.add_(1)
            total.add_(x.sum())
            return {"y": x * by + settings["shift"]}

        step, size, by = wrap(step, watch=[settings], warmup=2, max_recaptures=99), 2, 2
        for number in range(200):
            if chance.random() < 0.1:
                size, by = chance.choice([2, 3]), chance.choice([2, 2.0, True, 1, 0.0, -0.0])
            if chance.random() < 0.05:
                settings["shift"] = chance.choice([0, 0.0, -0.0, 1])
            count = torch.zeros(1)
            seen += [step(torch.arange(size) + number, count, by=by)["y"], count]
        return list(map(bits, [*seen, total])), step

    (plain, _), (graphed, step) = run(lambda step, **_: step), run(Graphed)
    assert graphed == plain
    assert 10 < step.captures < step.calls / 4


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ({"by": 2}, {"by": 2.0}, "argument ['by']: 2 -> 2.0"),
        ({"by": 1}, {"by": True}, "argument ['by']: 1 -> True"),
        ({"by": 0.0}, {"by": -0.0}, "argument ['by']: 0.0 -> -0.0"),
        ({}, {"by": []}, "len(argument ['by']): None -> 0"),
        ({"by": 1, "to": 1}, {"to": 1, "by": 1}, "the arguments are in another order"),
    ],
)
def test_an_argument_that_only_compares_equal_is_captured_again(old, new, reason, caplog):
    graphed = Graphed(lambda x, **_: x + 1, warmup=1)
    with caplog.at_level(logging.WARNING, "identity.graph"):
        for keywords in old, old, old, new, new, new:
            graphed(torch.ones(1), **keywords)
    assert (graphed.captures, caplog.messages) == (2, [f"capturing <lambda> again: {reason}"])


def test_keywords_in_another_order_are_not_swapped():
    graphed, one, five = Graphed(lambda a, b: a - b, warmup=1), torch.ones(1), torch.ones(1) * 5
    assert [graphed(a=five, b=one).item() for _ in range(3)] == [4, 4, 4]
    assert [graphed(b=one, a=five).item() for _ in range(3)] == [4, 4, 4]


def test_containers_that_are_made_anew_for_each_call_are_no_change():
    graphed = Graphed(lambda batch, extras: batch["x"] + len(extras), warmup=1)
    for number in range(4):
        assert graphed(defaultdict(lambda: 0, x=torch.ones(1) * number), []).item() == number
    assert graphed.captures == 1


def test_the_log_shows_all_of_a_tensor_that_changed(caplog):
    graphed, x = Graphed(torch.neg, warmup=1), torch.ones(2, 1, 16, 12, 12)
    for tensor in x, x, x.half():
        graphed(tensor)
    assert caplog.messages[0].endswith("torch.float16, device(type='cpu'))")


def test_the_log_names_the_first_change_and_counts_the_rest(caplog):
    settings = {"a": 1, "b": 1}
    graphed = Graphed(torch.neg, watch={"s": settings}, warmup=1)
    for number in range(3):
        settings.update(a=number // 2, b=number // 2)
        graphed(torch.ones(1))
    assert caplog.messages == ["capturing neg again: s['a'] 0 -> 1 (and 1 more)"]


def test_over_its_budget_it_warns_once_and_runs_eagerly():
    graphed = Graphed(lambda x, by: x * by, warmup=1, max_recaptures=2, window=100)
    with pytest.warns(IdentityWarning, match="more than 2 times within 100 calls") as caught:
        results = [graphed(torch.ones(1), by).item() for by in range(6) for _ in range(3)]
    assert (results, graphed.captures, len(caught)) == (sorted([*range(6)] * 3), 3, 1)


def test_a_step_that_makes_its_own_graph_stale_is_refused():
    readings = iter(range(1000))
    graphed = Graphed(torch.neg, watch={"count": lambda: next(readings)}, warmup=1)
    graphed(torch.ones(1))
    with pytest.raises(CaptureError, match="neg makes its own graph stale: count"):
        graphed(torch.ones(1))


def test_what_cannot_be_graphed_is_named():
    with pytest.raises(InputError, match="warmup and window must be at least 1"):
        Graphed(torch.neg, warmup=0)
    for tensor in torch.ones(1, requires_grad=True), torch.ones(1, device="meta"):
        with pytest.raises(InputError, match=r"argument \[0\] must be on the GPU and not require"):
            Graphed(torch.neg)(tensor)
