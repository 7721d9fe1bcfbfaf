import pytest

pytest.importorskip("torch")
from identity.graph.torch.schedule import Schedule, Turn


def test_a_stale_graph_warms_up_in_full_and_new_arguments_for_one_step():
    schedule = Schedule(warmup=3, limit=8, window=100)

    def eager_steps():
        return next(n for n in range(9) if schedule.turn(0, False) is Turn.CAPTURE)

    assert eager_steps() == 3
    schedule.arguments_changed()
    assert eager_steps() == 1
    schedule.went_stale()
    schedule.arguments_changed()
    assert eager_steps() == 3


def test_the_budget_for_recaptures_comes_back_as_the_window_moves():
    schedule = Schedule(warmup=1, limit=2, window=100)
    assert [schedule.turn(0, False) for _ in range(2)] == [Turn.WARM_UP, Turn.CAPTURE]
    allowed = [c for c in (1, 2, 3, 100, 101, 102, 103) if schedule.turn(c, True) is Turn.CAPTURE]
    assert allowed == [1, 2, 101, 102]
