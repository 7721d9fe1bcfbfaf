"""What a step is, and what two runs' steps show without their operations."""

import copy
import gc
import random
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import identity.trace
from identity.errors import InputError
from identity.trace import file
from identity.trace.model import End, label
from tests.trace.support import outcome_of, steps_of, trace


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))


def train(
    steps=5, before=lambda step, model, optimizer: None, batch=lambda step: torch.randn(6, 4)
):
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        before(step, model, optimizer)
        optimizer.zero_grad()
        model(batch(step)).square().sum().backward()
        optimizer.step()
    return model


def labels(step):
    return [label(row.key) for row, _ in step.items()]


def ends(steps):
    return [step.end for step in steps if step.end != End.EXIT]


def test_a_step_has_the_fingerprints_of_what_the_program_computed(tmp_path):
    kept = []
    steps = steps_of(tmp_path, lambda: kept.append(train(3)))
    assert ends(steps) == [End.OPTIMIZER] * 3
    values = {label(row.key): value for row, value in steps[2].items()}
    expected = dict(kept[0].state_dict())
    expected |= {f"{name}.grad": p.grad for name, p in kept[0].named_parameters()}
    assert set(values) == {*expected, "input of Sequential", "output of Sequential"}
    assert all(values[name] == identity.trace.fingerprint(t) for name, t in expected.items())
    assert set(steps[2].random) == {"PyTorch"} and steps[2].options["the optimizer's lr"] == "0.001"
    assert steps[2].settings["matmul_precision"] == "ieee"


def test_without_an_optimizer_each_outermost_call_is_a_step(tmp_path):
    def serve():
        model, softmax = net().eval(), nn.Softmax(-1)
        with torch.inference_mode():
            for _ in range(4):
                softmax(model(torch.randn(2, 4)))

    assert ends(steps_of(tmp_path, serve, operations=[(1, 2)])) == [End.MODEL] * 4


def test_calls_before_the_first_optimizer_step_are_part_of_step_0(tmp_path):
    def program():
        model = net()
        for _ in range(3):
            model(torch.randn(2, 4))
        train(2)

    steps = steps_of(tmp_path, program)
    assert ends(steps) == [End.OPTIMIZER] * 2
    assert labels(steps[0]).count("output of Sequential") == 4


def test_marks_take_over_and_notes_are_compared(tmp_path):
    def program(other):
        for step in range(3):
            train(2)
            identity.trace.note("metrics", {"loss": torch.tensor(float(other and step == 2))})
            identity.trace.step()

    outcome = outcome_of(tmp_path, program)
    assert (outcome.divergence.step, outcome.divergence.tensors) == (2, ("metrics.loss",))


def test_without_a_trace_marks_do_nothing_but_a_wrong_call_is_still_refused():
    assert identity.trace.step() is identity.trace.note("x", torch.ones(1)) is None
    with pytest.raises(InputError, match="name must be text"):
        identity.trace.note(torch.ones(1), "x")


def test_a_wrapped_optimizer_and_a_closure_make_one_step(tmp_path):
    class Outer(torch.optim.SGD):
        def step(self, closure):
            return super().step(closure)

    def program():
        model = net()
        torch.optim.SGD(model.parameters())
        optimizer = Outer(model.parameters())
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for _ in range(2):
            optimizer.step(lambda: model(torch.randn(3, 4)).sum().backward())

    steps = steps_of(tmp_path, program)
    assert ends(steps) == [End.OPTIMIZER] * 2
    assert "3.weight.grad" in labels(steps[0])


def at_3(change):
    def program(other):
        train(before=lambda step, *rest: other and step == 3 and change(*rest))

    return program


@pytest.mark.parametrize(
    ("change", "cause", "first"),
    [
        (lambda model, optimizer: torch.rand(1), "random", "input of Sequential"),
        (lambda model, optimizer: optimizer.param_groups[0].update(lr=0.1), "program", "0.weight"),
        (lambda model, optimizer: model[3].bias.data.add_(1), None, "output of Sequential"),
    ],
)
def test_the_step_is_named_with_what_can_be_known_of_its_cause(tmp_path, change, cause, first):
    outcome = outcome_of(tmp_path, at_3(change))
    found = outcome.divergence
    assert (outcome.is_same, outcome.agreed) == (False, 3)
    assert (found.step, found.cause, found.tensors[0], found.operation) == (3, cause, first, None)


def test_a_setting_that_holds_for_one_step_is_named(tmp_path):
    def program(other):
        model = net()
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(4):
            with torch.autocast("cpu", enabled=other and step == 2):
                model(torch.randn(6, 4)).sum().backward()
            optimizer.step()

    for operations in (), [(2, 2)]:
        found = outcome_of(tmp_path, program, operations=operations).divergence
        assert (found.step, found.cause) == (2, "setting")
        assert "autocast is off in a and bfloat16 in b" in found.explanation[-1]


@pytest.mark.parametrize(("module", "name"), [(random, "Python"), (np.random, "NumPy")])
def test_a_generator_of_the_host_that_chose_the_batch_is_named(tmp_path, module, name):
    def program(other):
        module.seed(int(other))
        train(batch=lambda step: torch.tensor([[module.random()] * 4, [0.0] * 4]))

    found = outcome_of(tmp_path, program).divergence
    assert (found.step, found.cause) == (0, "random")
    assert found.explanation == (f"The random state of {name} differs.",)


@pytest.mark.parametrize("operations", [(), [(0, 9)]])
def test_logging_padding_and_garbage_are_no_divergence(tmp_path, operations):
    class Padded(nn.Module):
        def __init__(self, garbage):
            super().__init__()
            self.layer = nn.Linear(4, 4)
            self.register_buffer("scratch", torch.full([5], garbage))

        def forward(self, padded):
            self.scratch[0] += 1
            return self.layer(padded[:3])

    def program(other):
        torch.manual_seed(0)
        model = Padded(float(other))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(4):
            padded = torch.cat([torch.randn(3, 4), torch.full([2, 4], float(other))])
            if other:
                identity.trace.note("extra", padded + random.random())
                with torch.no_grad():
                    model.layer(padded).norm().item()
            model(padded).sum().backward()
            optimizer.step()

    outcome = outcome_of(tmp_path, program, operations=operations)
    assert (outcome.is_same, outcome.divergence, outcome.summary) == (
        True,
        None,
        "All 4 steps agree.",
    )
    assert "These differ, but changed no result: scratch, input of Padded." in outcome.notes


def test_a_run_that_ends_sooner_is_another_program(tmp_path):
    found = outcome_of(tmp_path, lambda other: train(3 + other)).divergence
    assert (found.step, found.cause) == (3, "program")
    assert found.explanation == ("a ends after 3 steps, and b goes on.",)


def test_what_cannot_be_read_is_not_called_the_same(tmp_path):
    outcome = outcome_of(tmp_path, lambda other: net().to("meta")(torch.ones(2, 4, device="meta")))
    assert (outcome.is_same, outcome.divergence) == (False, None)
    assert any("could not be read" in note for note in outcome.notes)


def test_models_with_nothing_in_common_are_not_called_the_same(tmp_path):
    def program(other):
        (nn.Tanh() if other else nn.Sigmoid())(torch.ones(2))

    assert outcome_of(tmp_path, program).divergence.cause == "program"


def test_the_trace_keeps_no_model_alive(tmp_path):
    def program():
        model = weakref.ref(train(2))
        gc.collect()
        assert model() is None

    assert ends(steps_of(tmp_path, program, operations=[(0, 9)])) == [End.OPTIMIZER] * 2


def test_memory_stays_flat_even_if_every_step_has_a_new_shape(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_TABLES", 16)
    sizes = []

    def program():
        model = nn.Identity()
        for step in range(3000):
            if step == 1000:
                tracemalloc.start()
            model(torch.ones(step % 500))
            if step in (1999, 2999):
                sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()

    (only,) = trace(tmp_path, program).values()
    assert len(ends(only.steps())) == 3000
    assert sizes[1] - sizes[0] < 16 * 1000


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_change_after_the_last_step_is_seen(tmp_path, is_saved):
    def program(other):
        model = train(2)
        model[0].weight.data.add_(other)
        kept.append(model.state_dict() if is_saved else model)

    kept = []
    outcome = outcome_of(tmp_path, program)
    assert outcome.summary == "The runs part after their last step, in what would be step 2."
    assert outcome.divergence.tensors == ("0.weight",)


def test_a_moving_average_that_is_never_called_is_seen(tmp_path):
    def program(other):
        def average(step, model, optimizer):
            if not step:
                twins.append(copy.deepcopy(model))
            twins[-1][0].weight.data.lerp_(model[0].weight.data, 0.1 + (other and step == 3))

        train(before=average)

    twins = []
    found = outcome_of(tmp_path, program).divergence
    assert (found.step, found.tensors) == (3, ("another Sequential.0.weight",))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_or_traced_module_is_a_model_like_any_other(tmp_path):
    def program():
        x = torch.ones(2, 4)
        for model in torch.jit.trace(net().eval(), x), torch.jit.script(net().eval()):
            model(x)

    assert "3.weight" in labels(steps_of(tmp_path, program)[-2])


def test_an_output_of_any_class_and_a_note_of_any_number_are_compared(tmp_path):
    class Policy(nn.Linear):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), self.spread)

    def program(other):
        torch.manual_seed(0)
        policy = Policy(2, 2)
        policy.spread = 1.0 + other
        identity.trace.note(
            "log", {"array": np.arange(3)[::-1] + other, "loss": 0.5 + other, "text": "a"}
        )
        policy(torch.ones(2))

    outcome = outcome_of(tmp_path, program)
    assert outcome.divergence.tensors == ("log.array", "log.loss", "output scale of Policy")
    assert "The note log.text is no tensor, array or number, and is not compared." in outcome.notes


def test_a_step_that_a_scaler_skips_is_still_a_step(tmp_path):
    def program(other):
        model, scaler = net(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(
                model(torch.randn(3, 4)).sum() * (1e38 if other and step == 2 else 1)
            ).backward()
            scaler.step(optimizer)
            scaler.update()

    found = outcome_of(tmp_path, program, operations=[(0, 9)]).divergence
    assert (found.step, found.operation, found.cause) == (2, "aten.mul", "program")


def test_logging_adds_no_step_to_training_without_an_optimizer(tmp_path):
    def program(other):
        model = net().eval()
        for step in range(4):
            model.zero_grad()
            model(torch.randn(3, 4)).sum().backward()
            with torch.no_grad():
                model[0].weight -= model[0].weight.grad
                if other and step == 1:
                    model(torch.ones(3, 4))

    assert outcome_of(tmp_path, program).summary == "All 4 steps agree."


def test_a_model_left_in_eval_mode_is_named(tmp_path):
    found = outcome_of(tmp_path, at_3(lambda model, optimizer: model.eval())).divergence
    assert found.explanation == ("In this step, Sequential.training is True in a and False in b.",)


def test_a_loaders_thread_that_calls_a_model_is_no_divergence(tmp_path):
    def program(other):
        encoder = nn.Linear(4, 4)
        with ThreadPoolExecutor(1) as pool:
            train(
                before=lambda step, *_: (
                    step == other and pool.submit(encoder, torch.ones(4)).result()
                )
            )

    outcome = outcome_of(tmp_path, program)
    assert (
        outcome.is_same and "Calls of a model on another thread are not compared." in outcome.notes
    )


def test_threads_that_call_at_once_are_neither_the_same_nor_different(tmp_path):
    def program(other):
        model, both = nn.Linear(2, 2), threading.Barrier(2)
        model.register_forward_hook(lambda *_: both.wait(60) * 0 or None)
        with ThreadPoolExecutor(2) as pool:
            first = pool.submit(model, torch.ones(2))
            while not both.n_waiting:
                time.sleep(0.01)
            pool.submit(model, torch.ones(2)).result(), first.result()

    outcome = outcome_of(tmp_path, program, may_fail=True)
    assert (outcome.is_same, outcome.divergence) == (False, None)
    assert "no fixed order" in outcome.summary


def test_a_fault_of_ours_spares_the_program_and_is_never_the_same(tmp_path, capfd):
    class Hostile(dict):
        def items(self):
            raise OSError("no items")

    def program(other):
        train(2)
        done.append(nn.Identity()(Hostile()))

    done = []
    outcome = outcome_of(tmp_path, program, may_fail=True)
    assert (len(done), outcome.is_same, outcome.divergence) == (2, False, None)
    assert "OSError: no items" in outcome.summary
    assert "identity: the trace ends here: OSError: no items" in capfd.readouterr().err
