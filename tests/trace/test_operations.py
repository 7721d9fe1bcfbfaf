"""The operation at which two runs part, on the CPU."""

import ctypes
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import identity.trace
from identity.trace.divergence.causes.knowledge import Difference
from tests.trace.support import ALL, line_of, outcome_of, steps_of, trace

noisy = set()  # the names of the operations that are nondeterministic for now
counts = []


@torch.library.custom_op("test_trace::jitter", mutates_args=())
def jitter(x: torch.Tensor, name: str) -> torch.Tensor:
    return x + (name in noisy) * int.from_bytes(os.urandom(3)) / 2**30


jitter.register_autograd(lambda context, gradient: (jitter(gradient, "backward"), None))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return jitter(self.layer(x), "forward")  # the jitter


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.blocks, self.middle = nn.ModuleList([Block(), Block()]), middle

    def forward(self, x):
        return self.blocks[1](self.middle(self.blocks[0](x)))


def train(middle=torch.relu, noise=(), before=lambda model: None, steps=4, **options):
    """`noise` and `before` apply to step 2."""
    torch.manual_seed(0)
    model = Net(middle)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for step in range(steps):
        noisy.clear()
        if step == 2:
            noisy.update(noise)
            before(model)
        optimizer.zero_grad()
        model(torch.randn(5, 8)).square().sum().backward()
        optimizer.step()
    noisy.clear()
    return model


def found_in(tmp_path, program, operations=((2, 2),), **options):
    return outcome_of(tmp_path, program, operations=operations, **options).divergence


def test_a_nondeterministic_operation_is_named_with_its_module_and_line(tmp_path):
    found = found_in(tmp_path, lambda other: train(noise=["forward"]))
    assert (found.step, found.cause, found.operation) == (
        2,
        "nondeterministic",
        "test_trace.jitter",
    )
    assert (found.module, found.file, found.line) == (
        "blocks.0",
        __file__,
        line_of(__file__, "the jitter"),
    )


def test_one_in_the_backward_pass_has_the_line_of_its_forward_operation(tmp_path):
    found = found_in(tmp_path, lambda other: train(noise=["backward"]))
    line = line_of(__file__, "the jitter")
    assert (
        found.where
        == f"test_trace.jitter in the backward pass of blocks.1 (Block), test_operations.py:{line}"
    )


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_is_followed(tmp_path, use_reentrant):
    def middle(x):
        return checkpoint(inner, x, use_reentrant=use_reentrant)

    def inner(x):
        return jitter(x, "inner")  # the checkpoint

    found = found_in(tmp_path, lambda other: train(middle, ["inner"]))
    assert (found.cause, found.line) == ("nondeterministic", line_of(__file__, "the checkpoint"))


def test_every_nondeterministic_operation_is_listed(tmp_path):
    outcome = outcome_of(
        tmp_path,
        lambda other: train(noise=["forward", "backward"]),
        operations=[(2, 2)],
        repeat=True,
    )
    assert [line.partition(",")[0] for line in outcome.nondeterministic] == [
        "test_trace.jitter in blocks.0 (Block)",
        "test_trace.jitter in blocks.1 (Block)",
        "test_trace.jitter in the backward pass of blocks.1 (Block)",
        "test_trace.jitter in the backward pass of blocks.0 (Block)",
    ]


def test_another_library_is_to_blame_before_nondeterminism_is(tmp_path):
    def program(other):
        train(noise=["forward"] * other)

    differences = [
        Difference("library", "libcupti.so.13"),
        Difference("library", "libours.so sha256"),
    ]
    found = found_in(tmp_path, program, differences=differences[1:])
    assert found.cause == "kernel" and "libours differs" in found.explanation[0]
    assert (
        found_in(tmp_path, program, differences=differences, repeat=True).cause
        == "nondeterministic"
    )


def test_logging_and_garbage_before_the_cause_are_passed_over(tmp_path):
    def middle(x, other):
        if other:
            jitter(x.detach(), "logging").std().item()
        padded = torch.empty(9, 8)
        padded.numpy()[:] = other  # An allocator may leave anything there.
        padded[:5] = x
        return jitter((padded * 2)[:5], "cause")  # the true cause

    found = found_in(
        tmp_path, lambda other: train(lambda x: middle(x, other), ["logging", "cause"])
    )
    assert (found.cause, found.line) == ("nondeterministic", line_of(__file__, "the true cause"))


def poke(tensor):
    ctypes.c_float.from_address(tensor.data_ptr()).value = 3.0


def test_a_write_to_a_parameter_behind_our_back_is_named(tmp_path):
    found = found_in(
        tmp_path, lambda other: train(before=lambda m: other and poke(m.blocks[1].layer.weight))
    )
    assert (found.cause, found.operation, found.module) == (
        "unseen-write",
        "aten.addmm",
        "blocks.1.layer",
    )
    assert "blocks.1.layer.weight has changed" in found.explanation[0]


def test_so_is_one_to_an_activation(tmp_path):
    def middle(x, other):
        x = x * 2
        if other and noisy:
            poke(x)
        return x.relu()

    found = found_in(tmp_path, lambda other: train(lambda x: middle(x, other), ["now"]))
    assert (found.cause, found.operation) == ("unseen-write", "aten.relu")


def test_an_extension_that_only_passes_a_difference_on_is_not_blamed(tmp_path):
    def middle(x):
        made = torch.empty_like(x)
        made.numpy()[:] = np.tanh(jitter(x, "early").detach().numpy())  # the early one
        return x * made

    found = found_in(tmp_path, lambda other: train(middle, ["early"]))
    assert (found.cause, found.line) == ("nondeterministic", line_of(__file__, "the early one"))


def test_nor_is_a_number_that_went_through_python(tmp_path):
    def middle(x):
        return x * jitter(x.detach(), "early").sum().item()

    assert found_in(tmp_path, lambda other: train(middle, ["early"])).cause == "nondeterministic"


def test_an_operation_that_only_one_run_has_is_named(tmp_path):
    def shrink(model):
        model.blocks[1].layer.weight.data.mul_(0.5)  # the shrinking

    for operations in [(2, 2)], ALL:
        found = found_in(
            tmp_path, lambda other: train(before=lambda m: other and shrink(m)), operations
        )
        assert (found.step, found.cause, found.operation) == (2, "program", "aten.mul_")
        assert found.line == line_of(__file__, "the shrinking")


def test_another_argument_is_another_program(tmp_path):
    found = found_in(tmp_path, lambda other: train(lambda x: x * (2 + other)), ALL)
    assert (found.step, found.cause, found.operation) == (0, "program", "aten.mul")
    assert found.explanation == ("Its arguments differ: other=2 in a and other=3 in b.",)


@pytest.mark.parametrize(
    ("options", "operation"),
    [
        ({"fused": True}, "aten._fused_adamw_"),
        ({"foreach": True}, "aten._foreach_mul_"),
        ({}, "aten.mul_"),
    ],
)
def test_an_optimizers_operations_are_seen(tmp_path, options, operation):
    found = found_in(tmp_path, lambda other: train(weight_decay=0.5 + other, **options), ALL)
    assert (found.cause, found.operation) == ("program", operation)


def test_an_unseeded_model_is_random_from_its_first_layer(tmp_path):
    def program(other):
        torch.manual_seed(other)
        nn.Linear(3, 3)(torch.ones(3))

    found = found_in(tmp_path, program, ALL)
    assert (found.step, found.cause, found.operation) == (0, "random", "aten.uniform_")


def test_another_checkpoint_is_another_input(tmp_path):
    def program(other):
        torch.manual_seed(0)
        model = nn.Linear(1, 1)
        model.load_state_dict({"weight": torch.tensor([[1.0 + other]]), "bias": torch.zeros(1)})
        model(torch.ones(1))

    found = found_in(tmp_path, program, ALL)
    assert (found.cause, found.operation) == ("input", "aten.copy_")


@pytest.mark.parametrize("way", ["rows", "refilled", "labels"])
def test_data_is_input_however_it_comes(tmp_path, way):
    def program(other):
        torch.manual_seed(0)
        model, data, batch = nn.Linear(2, 2), torch.randn(9, 2), torch.zeros(2)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(4):
            row = step + (other and step == 2)
            batch.numpy()[:] = row
            given = {"rows": data[row], "refilled": batch}.get(way, data[0])
            (
                model(given) - torch.tensor([1.0, row if way == "labels" else 0])
            ).square().sum().backward()
            optimizer.step()

    for operations in [(2, 2)], ALL:
        found = found_in(tmp_path, program, operations)
        assert (found.step, found.cause) == (2, "input")


def sensitive():
    """Each of these takes another path under a plain dispatch mode, or changes its arguments."""
    torch.manual_seed(0)
    x, value = torch.randn(40, 33, 70), torch.tensor(0.3, requires_grad=True)
    square, small = torch.randn(30, 30), torch.rand(300).add(0.5).requires_grad_()
    norm = nn.BatchNorm1d(33)
    results = [x @ torch.randn(1, 70, 90), torch.linalg.svdvals(square), norm(x), norm.running_var]
    results += [
        torch.linalg.eigvalsh(square),
        torch.linalg.cond(square),
        torch.dropout(x, 0.5, True),
    ]
    (x.masked_fill(x > 0, value) * x).sum().backward()
    small.prod().backward()
    return [
        each.detach().clone() for each in (*results, value.grad, small.grad, torch.get_rng_state())
    ]


@pytest.mark.parametrize("repeat", [False, True])
def test_tracing_changes_no_result_and_no_random_state(tmp_path, repeat):
    def program(kept):
        kept += [*sensitive(), *train(nn.Dropout(), fused=True).parameters(), torch.get_rng_state()]

    plain, traced = [], []
    program(plain)
    trace(tmp_path, program, traced, operations=ALL, repeat=repeat)
    assert list(map(torch.equal, plain, traced)) == [True] * len(plain)


def test_a_step_may_end_inside_the_programs_own_mode(tmp_path):
    def program():
        with FlopCounterMode(display=False) as counter:
            train()
        counts.append(counter.get_total_flops())

    counts = []
    program()
    steps = steps_of(tmp_path, program, operations=[(1, 1)])
    assert counts[0] == counts[1] > 0
    assert [bool(step.operations) for step in steps] == [False, True, False, False, False]


def test_operations_after_a_block_of_inference_are_seen(tmp_path):
    def program():
        model = nn.Linear(2, 2)
        with torch.inference_mode():
            model(torch.ones(2))
        identity.trace.note("after", torch.ones(2).cumsum(0))

    steps = steps_of(tmp_path, program, operations=[(1, 1)])
    assert "aten.cumsum" in [operation.name for operation in steps[1].operations]


def test_an_operations_error_is_the_programs_own(tmp_path):
    def program():
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            nn.Linear(2, 2)(torch.ones(3, 3))
        train(steps=1)

    assert steps_of(tmp_path, program, operations=ALL, repeat=True)[0].operations


@torch.library.custom_op("test_trace::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    counts.append(None)
    return x + len(counts)


def test_an_operation_with_a_state_of_its_own_is_not_listed(tmp_path):
    def program(other):
        counts.clear()
        train(lambda x: x * counted(torch.ones(1)), ["backward"])

    outcome = outcome_of(tmp_path, program, operations=[(2, 2)], repeat=True)
    assert {line.split()[0] for line in outcome.nondeterministic} == {"test_trace.jitter"}


def test_what_an_extension_wrote_is_traced_to_where_it_was_allocated(tmp_path):
    def middle(x, other):
        made = torch.empty_like(x)  # the allocation
        made.numpy()[:] = 1 + other
        return x * made

    found = found_in(tmp_path, lambda other: train(lambda x: middle(x, other)), ALL)
    assert (found.cause, found.operation) == ("unseen-write", "aten.mul")
    assert f"test_operations.py:{line_of(__file__, 'the allocation')}" in found.explanation[0]
