"""Batch invariance of PyTorch callables, on CPU tensors."""

import itertools
import re

import numpy as np
import pytest

from identity.cuda import device
from identity.errors import DriverError, InputError
from identity.policies.ledger import file as ledger_file
from identity.verify import DTYPES, Probe, check

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(device, "devices", tuple)


def normal(*shapes):
    return lambda probe: [probe.normal(*shape) for shape in shapes]


ROWS, SQUARE = normal((12, 5)), (12, 12)


def checked(code, probes=ROWS, **keywords):
    (result,) = check(code, probes, claims=["batch-invariant"], arrays="torch", **keywords)
    return f"{result.outcome}: {result.evidence.removeprefix('on the CPU, ')}"


def batched_in(text):
    assert text.startswith("pass"), text
    return text.partition("batched arguments: ")[2]


def product(x, w):
    """A matrix product that adds in one order, whatever the shapes."""
    return sum(x[:, k, None] * w[k] for k in range(len(w)))


def test_rowwise_code_passes_in_all_four_dtypes():
    verdict = check(
        lambda x: x * x - x.amax(1, True),
        ROWS,
        claims="batch-invariant",
        dtypes=DTYPES,
        arrays="torch",
    )
    assert [(r.dtype, r.outcome) for r in verdict] == [(dtype, "pass") for dtype in DTYPES]
    assert all(result.evidence.startswith("on the CPU, 12 rows") for result in verdict)


def test_the_evidence_names_the_row_the_sizes_and_the_values():
    def code(x):
        y = x.clone()
        if len(x) == 7:
            y[3, 2] = torch.nextafter(y[3, 2], torch.tensor(np.inf))
        return y

    value = ROWS(Probe("float32", 0))[0].stored[3, 2]
    moved = np.nextafter(value, np.float32(np.inf))
    assert checked(code).startswith(
        f"fail: row 3 depends on the batch's size: output 0 at [3, 2] is {float(value)} in the "
        f"batch of 12, and {float(moved)} in a batch of 7 (1 of 35 values differ)"
    )


@pytest.mark.parametrize("size", [1, 2, 3, 8, 17, 32, 50, 65, 99, 100])
def test_another_path_at_one_size_is_found(size):
    found = checked(lambda x: x + (len(x) == size), normal((100, 2)))
    assert re.match(rf"fail: row 0 depends on the batch's size.* of {size}\b", found)


def split_sum(x):
    """A smaller batch splits each row, as split-K does to fill a GPU."""
    parts = x.chunk(4 if len(x) < 4 else 1, dim=1)
    return sum(sum(part.unbind(1)) for part in parts)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (split_sum, "the batch's size:"),
        (lambda x: x - x.mean(0), "the batch's size:"),
        (
            lambda x: x + torch.arange(len(x))[:, None],
            "its position: .* as row 0 of a batch of 12",
        ),
        (lambda x: x + x[0], "the other rows: .* in a batch of 12 with other rows"),
        (lambda x: x.cumsum(0), "the other rows:"),
        (lambda x: x * 0 if len(x) == 1 else x * 0 + 0.0, "the batch's size: .* -0.0"),
        (lambda x: x[:, None, 0] * x[:, 0], r"the batch's size: .*\(12, 12\) .*\(1, 1\)"),
        (lambda x: x.double() if len(x) == 2 else x, "the batch's size: .* float64"),
        (lambda x: torch.batch_norm(x, *[None] * 4, True, 0.1, 1e-5, False), "the batch's size:"),
        (lambda x: (2 * x, (x - x.mean(0)).T), "the batch's size: output 1"),
    ],
)
def test_dependence_is_found_with_its_cause(code, cause):
    assert re.match(rf"fail: row \d+ depends on {cause}", checked(code, normal((12, 64))))


@pytest.mark.parametrize("only_size", [None, 3])
def test_unstable_code_is_told_from_code_that_depends_on_the_batch(only_size):
    calls = itertools.count(1)
    found = checked(lambda x: x + next(calls) * (only_size in (None, len(x))))
    assert found.startswith(
        f"fail: not bit-stable: two runs of the same batch of {only_size or 12}"
    )


def test_an_output_that_is_not_written_is_not_stable():
    found = checked(lambda x, y: y[:, 1:].copy_(x[:, 1:]), lambda p: (*ROWS(p), p.output(12, 5)))
    assert re.match("fail: not bit-stable.*poison", found)


def test_a_size_that_the_code_rejects_is_a_failure():
    found = checked(lambda x: x.view(-1, 2, 5).view(-1, 5))
    assert found.startswith("fail: a batch of 1 of the 12 rows raised RuntimeError")


@pytest.mark.parametrize("rows", [2, 3, 12])
@pytest.mark.parametrize(
    ("code", "shapes", "expected"),
    [
        (product, ["nn", "nn"], "0"),
        (lambda x, bias: x + bias, ["nn", "n"], "0"),
        (lambda x, scale: x * scale[:, None], ["nn", "n"], "0, 1"),
        (lambda x, w, residual: product(x, w) + residual, ["nn"] * 3, "0, 2"),
        (lambda x, y: (2 * x, 3 * y), ["nn", "n"], "0, 1"),
        (lambda x, w: (product(x, w).T, w), ["nn", "nn"], "0"),
    ],
)
def test_weights_are_told_from_batched_inputs_of_the_same_shape(code, shapes, expected, rows):
    probes = normal(*[(rows,) * len(shape) for shape in shapes])
    assert batched_in(checked(code, probes)) == expected


def test_constant_inputs_and_indices_are_inferred_too():
    def probes(probe):
        ids = probe.input(probe.rng.integers(12, size=12))
        ones, mask = probe.input(np.ones(12)), probe.input(np.ones(SQUARE, bool))
        return ids, probe.normal(*SQUARE), ones, mask, probe.normal(*SQUARE)

    def code(ids, table, gain, mask, residual):
        return table[ids] * gain * mask + residual

    assert batched_in(checked(code, probes)) == "0, 3, 4"


def test_a_second_input_that_leaks_is_not_taken_for_a_weight():
    found = checked(lambda x, y: x + y - y.mean(0), normal((32, 8), (32, 8)))
    assert re.match("fail: row 0 depends on the batch's size.*arguments: 0, 1 ", found)


@pytest.mark.parametrize(
    ("code", "probes", "expected"),
    [
        (lambda x, y: torch.mul(x, 2, out=y), lambda p: (*ROWS(p), p.output(12, 5)), "0, 1"),
        (lambda y, x: torch.mul(x, 2, out=y), lambda p: (p.output(12, 5), *ROWS(p)), "0, 1"),
        (lambda x, y: y.copy_(x.T), lambda p: (*ROWS(p), p.output(5, 12)), "0, 1 (dimension 1)"),
        (lambda x, y: y.copy_(x.ravel()), lambda p: (*ROWS(p), p.output(60)), "0, 1"),
        (lambda x: x.mul_(2), lambda p: p.inout(*ROWS(p)), "0"),
        (lambda x, y: y.add_(x), lambda p: (*ROWS(p), p.inout(np.zeros((12, 5)))), "0, 1"),
        (lambda x, n: x.view(n, 5), lambda p: (*ROWS(p), 12), "0, 1"),
        (lambda x, factor: x * factor, lambda p: (*ROWS(p), 12), "0"),
        (lambda x, k: x.topk(k).values, lambda p: (p.normal(12, 20), 12), "0"),
        (lambda x: x.squeeze(), normal((12, 1, 5)), "0"),
        (lambda x: x.flatten(0, 1), normal((12, 3, 5)), "0"),
        (lambda x: {"best": x.argmax(1)}, ROWS, "0"),
        (lambda x: 2 * x, lambda p: p.input(np.arange(12.0)), "0"),
    ],
)
def test_common_conventions_need_no_keyword(code, probes, expected):
    assert batched_in(checked(code, probes)) == expected


@pytest.mark.parametrize("shape", [(12, 5), (60,), (5, 12)])
def test_a_declared_output_that_mixes_rows_is_compared(shape):
    def code(x, y):
        centred = x - x.mean(0)
        y.copy_(centred.T if shape == (5, 12) else centred.view(y.shape))
        return 2 * x

    found = checked(code, lambda probe: (*ROWS(probe), probe.output(*shape)))
    assert found.startswith("fail: row 0 depends on the batch's size: output 0")


def test_outputs_without_rows_are_left_out_and_named():
    found = checked(lambda x: (x.sum(), 2 * x, x.sum(0), torch.rand(())), normal(SQUARE))
    assert re.match("pass: .*outputs without rows, not compared: 0, 2, 3;", found)


def test_a_model_gives_the_verdict_that_running_it_by_hand_does():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.LogSoftmax(1))
    probes = normal((9, 512))
    x = torch.from_numpy(probes(Probe("float32", 0))[0].stored)
    same = all(torch.equal(model(x[:n].clone()), model(x)[:n]) for n in range(1, 9))
    assert ("depends on the batch's size:" in checked(model, probes)) is not same


@pytest.mark.parametrize(
    ("code", "shapes", "batched", "expected"),
    [
        (lambda w, x: product(x, w), [(5, 4), (12, 5)], 1, "1"),
        (lambda x, y: x + y, [SQUARE, SQUARE], range(2), "0, 1"),
        (lambda x, y: x.cumsum(0) * y, [(5, 12), (12,)], {0: -1, 1: 0}, "0 (dimension 1), 1"),
    ],
)
def test_the_keyword_says_what_is_batched(code, shapes, batched, expected):
    assert batched_in(checked(code, normal(*shapes), batched=batched)) == expected


def test_the_keyword_overrules_the_inference():
    probes = lambda probe: (*ROWS(probe), 12)  # noqa: E731
    assert checked(lambda x, n: x / n, probes, batched=(0, 1)).startswith("fail: row 0 depends")


@pytest.mark.parametrize(
    ("batched", "message"),
    [
        *[(bad, "gives the positions") for bad in ("x", [], -1, 0.0, [True, False], {0: None})],
        (5, "the probes give only 5"),
        ({0: 2}, r"shape \(12, 5\) has no dimension 2"),
        ((0, 1), "whose 5 is no multiple of the 12 rows"),
        ((0, 2), "which is 0.5"),
        ((3, 4), "no input array"),
    ],
)
def test_a_wrong_keyword_is_refused(batched, message):
    probes = lambda p: (*ROWS(p), p.normal(5), 0.5, 12, p.output(12))  # noqa: E731
    with pytest.raises(InputError, match=message):
        checked(print, probes, batched=batched)


def test_the_keyword_needs_its_claim():
    with pytest.raises(InputError, match='add "batch-invariant"'):
        check(abs, ROWS, arrays="torch", batched=0)


@pytest.mark.parametrize(
    ("code", "probes", "reason"),
    [
        (abs, normal((1, 5)), "a batch of 1 cannot be varied"),
        (abs, normal((0, 5)), "a batch of 0 cannot be varied"),
        (abs, normal(()), "no input is an array with rows"),
        (abs, lambda probe: probe.input(np.ones(SQUARE)), "all rows of the batch are the same"),
        (lambda x: x.sum(), ROWS, "no output has a row"),
        (lambda x: x.sum(0), normal(SQUARE), "no output has a row"),
        (lambda x: x * np.nan, ROWS, "is NaN"),
        (lambda x: x[1:], ROWS, "does not split into 12 rows"),
        (lambda x: None, ROWS, "the code has no output"),
        (lambda x: (x, object()), ROWS, "return only the arrays to compare"),
    ],
)
def test_a_check_that_could_not_fail_is_no_pass_and_is_not_recorded(code, probes, reason, workdir):
    assert re.match(f"fail: nothing was shown: .*{reason}", checked(code, probes, ledger="l.json"))
    assert not (workdir / "l.json").exists()


def test_the_ledger_files_a_result_under_the_cpu_and_runs_it_again(workdir):
    broken = False

    def code(x):
        return x + (broken and len(x) == 1)

    assert checked(code, ledger="l.json").startswith("pass")
    (entry,) = ledger_file.read("l.json").entries
    assert (entry.key.platform.device, entry.key.code, entry.key.kernels) == ("CPU", None, ())
    assert torch.__version__ in entry.key.platform.driver
    (workdir / "first").hardlink_to("l.json")
    checked(code, ledger="l.json")
    assert (workdir / "first").samefile("l.json")
    broken = True
    assert checked(code, ledger="l.json").startswith("fail")
    assert [entry.outcome for entry in ledger_file.read("l.json").standing()] == ["fail"]


def test_each_layout_has_a_key_of_its_own(workdir):
    for axis in 0, 1:
        checked(lambda x: x.cumsum(1), batched={0: axis}, ledger="l.json")
    assert [entry.outcome for entry in ledger_file.read("l.json").standing()] == ["pass", "fail"]


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"claims": ["bit-stable"]},
        {"claims": ["bit-stable", "batch-invariant"]},
        {"claims": ["batch-invariant"], "arrays": "plain"},
    ],
)
def test_everything_else_still_needs_a_gpu(keywords):
    with pytest.raises(DriverError, match="needs a GPU"):
        check(abs, ROWS, **{"arrays": "torch", **keywords})
    with pytest.raises(InputError, match="on_cpu is set, but only"):
        check(abs, ROWS, **{"arrays": "torch", **keywords}, on_cpu=True)


def test_the_cpu_can_be_chosen_on_a_machine_with_a_gpu(monkeypatch):
    monkeypatch.setattr(device, "devices", lambda: ("a GPU",))
    weight = torch.ones(5)
    assert checked(lambda x: x * weight, on_cpu=True).startswith("pass")


def test_a_language_models_log_probabilities_are_checked_with_their_mask():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()

    def probes(probe):
        lengths = probe.rng.integers(2, 5, size=(4, 1))
        return probe.input(probe.rng.integers(50, size=(4, 4))), probe.input(np.arange(4) < lengths)

    def one_at_a_time(ids, mask):
        rows = zip(ids.split(1), mask.split(1), strict=True)
        return torch.cat([model(i, attention_mask=m).logits.log_softmax(-1) for i, m in rows])

    assert batched_in(checked(one_at_a_time, probes)) == "0, 1"
    model.train()
    assert checked(one_at_a_time, probes).startswith("fail: not bit-stable")
