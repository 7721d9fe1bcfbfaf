import pytest
import torch

from identity.errors import InputError
from identity.trace import file, plan
from identity.trace.divergence import jobs
from tests.support import REPO
from tests.trace.support import ALL, trace


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    def program():
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        for _ in range(3):
            model(torch.randn(2))

    (only,) = trace(tmp_path_factory.mktemp("whole"), program, operations=ALL).values()
    return only


def saved(tmp_path, data):
    (tmp_path / "x.steps").write_bytes(data)
    return file.Trace(tmp_path / "x.steps")


def test_a_trace_cut_anywhere_has_its_whole_steps(tmp_path, whole):
    data, steps, counts = whole.path.read_bytes(), list(whole.steps()), set()
    for end in range(60, len(data), 7):
        cut = saved(tmp_path, data[:end])
        found = list(cut.steps())
        assert found == steps[: len(found)] and not cut.is_finished
        counts.add(len(found))
    assert counts >= {0, 1, 2, 3}


def test_a_killed_run_is_compared_as_far_as_it_got(tmp_path, whole):
    data = whole.path.read_bytes()
    cut = saved(tmp_path, data[: data.rindex(b"operations")])
    outcome = jobs.compare({0: whole}, {0: cut}, ("a", "b"))
    assert outcome.is_same and outcome.summary.startswith(
        "The 2 steps that both traces have agree."
    )


def test_zeros_after_a_crash_are_the_end(tmp_path, whole):
    assert list(saved(tmp_path, whole.path.read_bytes() + bytes(4096)).steps()) == list(
        whole.steps()
    )


def test_a_changed_bit_anywhere_is_noticed(tmp_path, whole):
    data = whole.path.read_bytes()
    for at in range(len(file.MAGIC), len(data), 3):
        with pytest.raises(InputError, match=r"x\.steps is damaged at byte"):
            list(saved(tmp_path, data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]).steps())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"{}", "is not a trace"),
        (file.MAGIC, "has no beginning"),
        (file.MAGIC + file.frame("begin", 2), "upgrade kernel-identity"),
        (file.Encoder().begin(0, "") + file.frame("tensors", 5, b""), "is damaged"),
    ],
)
def test_another_file_is_refused(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        list(saved(tmp_path, data).steps())


def test_steps_are_read_as_people_write_them():
    assert plan.ranges("0, 5 - 9,7") == [(0, 0), (5, 9), (7, 7)]


@pytest.mark.parametrize("text", ["", "-1", "9-5", "1,,2", "seven", "1.5", "²", "9" * 30])
def test_other_text_is_no_list_of_steps(text):
    with pytest.raises(InputError, match="steps"):
        plan.ranges(text)


def test_traces_of_version_1_still_give_their_answer():
    first, second = ({0: file.Trace(REPO / f"fixtures/traces-v1/{name}.steps")} for name in "ab")
    outcome = jobs.compare(first, second, ("a", "b"))
    assert (outcome.agreed, outcome.divergence.cause) == (2, "input")
    assert outcome.divergence.where == "aten.addmm in 0 (Linear), train.py:6"
