"""Watched modules and optimizers, in a step that runs on the CPU."""

import copy
import gc
import pickle
import weakref
from decimal import Decimal

import numpy
import pytest

import identity
from identity import StaleGraphError
from identity.graph.guard import watching
from tests.graph.support import set_data, told

torch = pytest.importorskip("torch")
from identity.graph.dependencies.comparing import Comparison  # noqa: E402
from tests.graph.dependencies.support import Descent, guarded, serving  # noqa: E402


@pytest.fixture
def trained():
    layers = torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 2, bias=False)
    model = torch.nn.Sequential(*layers)
    both = [model, Descent(model.parameters())]
    step(*both)
    return both


BATCH = torch.randn(3, 4)


def step(model, optimizer):
    optimizer.zero_grad()
    model(BATCH).sum().backward()
    optimizer.step()


def guard(both, watch=None):
    return guarded(lambda: step(*both), watch=watch or both, strict=False)


def test_the_message_says_what_where_and_what_to_do(trained):
    model, optimizer = trained
    made = guard(trained)
    set_data(model[0].weight)
    optimizer.param_groups[0]["lr"] = 0.0005
    with pytest.raises(StaleGraphError) as caught:
        made.check()
    assert sorted(str(caught.value).splitlines()) == [
        "  0.weight                was replaced; 1 launch uses it, k",
        "  optimizer lr (group 0)  0.001 -> 0.0005; a float is baked in, use a tensor lr",
        "Capture again, or update tensors in place with copy_(); put the value back.",
        "the graph cannot be replayed: 2 things changed since capture (train.py:41)",
    ]
    assert pickle.loads(pickle.dumps(caught.value)).changes == made.changes()


@pytest.mark.parametrize(
    ("change", "subject"),
    [
        (lambda m, o: set_data(m[0].bias), "0.bias"),
        (lambda m, o: setattr(m[0], "bias", None), "0.bias"),
        (lambda m, o: setattr(m[1], "eps", 0.1), "1.eps"),
        (lambda m, o: m.__setitem__(2, copy.deepcopy(m[2])), "2.weight"),
        (lambda m, o: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True), "1.weight"),
        (lambda m, o: m.double(), "0.weight"),
        (lambda m, o: m[1].eval(), "Sequential mode"),
        (lambda m, o: m[1].weight.requires_grad_(False), "1.weight.requires_grad"),
        (lambda m, o: set_data(o.state[m[0].bias]["exp_avg"]), "optimizer exp_avg of 0.bias"),
        (lambda m, o: o.state.clear(), "optimizer exp_avg of 2.weight"),
        (lambda m, o: o.param_groups[0].update(betas=(0.8, 0.999)), "optimizer betas (group 0)[0]"),
        (lambda m, o: o.add_param_group({"params": [torch.ones(2)]}), "optimizer parameter count"),
    ],
)
def test_a_watched_change_is_seen_though_everything_old_lives(change, subject, trained):
    model, optimizer = trained
    made = guard(trained)
    states = [t for state in optimizer.state.values() for t in state.values()]
    alive = [*model, *(t.untyped_storage() for t in (*model.state_dict().values(), *states))]
    change(model, optimizer)
    assert subject in [change.subject for change in made.changes()]
    assert "memory" not in [change.cause for change in made.changes()], alive


def test_a_swap_of_tensors_is_seen_and_not_hindered():
    model, other = torch.nn.BatchNorm1d(4).eval(), torch.ones(4)
    made = serving(model, BATCH, watch=model, strict=False)
    torch.utils.swap_tensors(model.running_var, other)
    assert told(made) == ["running_var was replaced"]


def test_an_optimizer_that_is_watched_alone_sees_its_parameters():
    table = torch.ones(4, requires_grad=True)
    optimizer, old = Descent([torch.ones(2, requires_grad=True), table]), table.data
    made = guarded(lambda: table * 2, watch=optimizer, strict=False)
    set_data(table)
    assert told(made) == ["optimizer parameter 1 was replaced"]
    table.data = old
    assert told(made) == []


def test_training_and_harmless_changes_raise_no_alarm(trained):
    model, optimizer = trained
    model.unused = torch.nn.Parameter(torch.ones(2))
    made = guard(trained)
    step(*trained)
    optimizer.zero_grad()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    model.eval().train()
    model.unused = torch.nn.Parameter(torch.ones(2))
    assert told(made) == told(made) == []
    set_data(model[2].weight)
    assert told(made) == ["2.weight was replaced"]


def test_what_is_watched_and_not_used_is_no_alarm(trained):
    model, optimizer = trained
    scale = [2]
    made = guarded(BATCH.neg, watch=[model, optimizer, lambda: scale[0]])
    model.eval().double()
    optimizer.param_groups[0]["lr"] = 1.0
    assert told(made) == []
    scale[0] = 3
    assert told(made) == ["watched lambda 0 2 -> 3"]


def test_an_optimizer_that_steps_outside_the_graph_may_change_its_settings(trained):
    model, optimizer = trained
    made = guarded(lambda: (optimizer.zero_grad(), model(BATCH).sum().backward()), watch=trained)
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.step()
    assert told(made) == []


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_is_watched_too(trained):
    model = torch.jit.script(trained[0])
    made = serving(model, BATCH, watch={"net": model}, strict=False)
    set_data(next(model.parameters()))
    assert told(made) == ["net.0.weight was replaced"]
    model.eval()
    assert told(made)[1:] == ["net mode 'train' -> 'eval'"]


def test_a_sound_check_compares_nothing(trained, monkeypatch):
    made = guard(trained)
    monkeypatch.setattr(Comparison, "differences", lambda *_: pytest.fail("took the slow path"))
    step(*trained)
    trained[0].eval().train()
    made.check()


def test_the_guard_keeps_neither_tensors_nor_modules_nor_itself_alive(trained):
    made = guard(trained, watch={"net": trained[0], "opt": trained[1], "settings": {"on": 1}})
    references = [weakref.ref(it) for it in (*trained, *trained[0].parameters())]
    trained.clear()
    gc.collect()
    assert all(reference() is None for reference in references)
    assert {change.what for change in made.changes()} == {"was freed"}
    assert made in identity.graph.live()
    reference = weakref.ref(made)
    del made
    assert reference() is None


def test_graphs_that_share_watchers_each_compare_with_their_own_capture(trained):
    shared, model = watching.watchers(trained), trained[0]
    first, old = guard(trained, shared), model[0].bias.data
    set_data(model[0].bias)
    second, new = guard(trained, shared), model[0].bias.data
    assert (told(first), told(second)) == (["0.bias was replaced"], [])
    model[0].bias.data = old
    assert (told(first), told(second)) == ([], ["0.bias was replaced"]), new


def test_exempt_memory_is_left_to_the_caller_and_the_rest_is_still_checked():
    model, held = torch.nn.Linear(4, 4, bias=False), [torch.ones(4)]
    made = guarded(lambda: model(held[0]).detach(), watch=model)
    made.exempt({model.weight.data_ptr()})
    model.weight = torch.nn.Parameter(torch.ones(4, 4))
    assert told(made) == []
    held.clear()
    assert [change.what for change in made.changes()] == ["was freed"]


EQUAL_BUT_NOT_THE_SAME = [
    (2, 2.0, "2 -> 2.0"),
    (1, True, "1 -> True"),
    (0.0, -0.0, "0.0 -> -0.0"),
    (0j, -0j, "0j -> (-0-0j)"),
    (float("nan"), "nan", "nan -> 'nan'"),
    (Decimal("0"), Decimal("-0"), "Decimal('0') -> Decimal('-0')"),
    ((0.9, 0.0), (0.9, -0.0), "0.0 -> -0.0"),
    ({(1, 2)}, {(1, 2.0)}, "{(1, 2)} -> {(1, 2.0)}"),
    (slice(0, 1), slice(0, True), "slice(0, 1, None) -> slice(0, True, None)"),
    (numpy.array(2.0), 2.0, "2.0 (float64) -> 2.0 (float)"),
    (numpy.float32(2), numpy.float16(2), "2.0 (float32) -> 2.0 (float16)"),
    (torch.tensor(0.0), torch.tensor(-0.0), "0.0 -> -0.0"),
    (torch.tensor(2.0), torch.tensor(2.0).half(), "2.0 (torch.float32) -> 2.0 (torch.float16)"),
]


@pytest.mark.parametrize(("old", "new", "what"), EQUAL_BUT_NOT_THE_SAME, ids=repr)
def test_a_value_that_only_compares_equal_is_a_change(old, new, what, trained):
    settings = trained[1].param_groups[0]
    settings["scale"] = old
    guards = guard(trained), guarded(BATCH.neg, watch=[lambda: settings["scale"]])
    settings["scale"] = new
    assert [[change.what for change in each.changes()] for each in guards] == [[what], [what]]
    settings["scale"] = copy.deepcopy(old)
    assert [each.changes() for each in guards] == [(), ()]
