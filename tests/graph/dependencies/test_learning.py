"""What a capture learns with no `watch`, in a step that runs on the CPU."""

import argparse
import collections
import copy
import dataclasses
import gc
import threading
import warnings
import weakref
from types import SimpleNamespace

import pytest

import identity
from identity import IdentityWarning
from identity.runtime import registry
from tests.graph.support import told

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.graph.dependencies.support import Descent, guarded, serving  # noqa: E402

X = torch.randn(3, 4)
GAIN = 1.0


@dataclasses.dataclass
class Config:
    shift: float = 1.0
    path: str = "unread"


@dataclasses.dataclass(slots=True)
class Slotted:
    shift: float = 1.0
    path: str = "unread"


class Adapted(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Dropout(0.0))
        self.adapters = nn.ModuleDict({name: nn.Linear(4, 4) for name in "ab"})
        self.head = nn.Linear(4, 4)
        self.active, self.scaling, self.terms = ["a"], {"a": 2.0, "b": 3.0}, {"one": 1.0}
        self.table, self.unused_table = torch.ones(4), torch.ones(4)
        self.temperature = torch.tensor(1.0)
        self.config, self.slotted = Config(), Slotted()
        self.space, self.flags = SimpleNamespace(on=1, unread=1), argparse.Namespace(on=1, unread=1)
        self.skipped, self.extra, self.cache = {"none"}, None, {}
        self.register_buffer("offset", torch.ones(4))

    def forward(self, x):
        self.rows = len(x)
        next(self.parameters()), list(self.modules())
        y = self.layers(x) * self.table + self.offset
        for name in self.active:
            if name in self.adapters.keys() and name not in self.skipped:  # noqa: SIM118
                y = y + self.adapters[name](x) * self.scaling[name]
        rows = self.rows
        if rows not in self.cache:
            self.cache[rows] = torch.ones(rows, 1)
        if self.extra is not None or getattr(self, "late", False):
            y = -y
        y = y * self.cache[rows] * self.space.on * self.flags.on * GAIN / self.temperature
        return y**self.power + sum(self.terms.values()) + self.config.shift + self.slotted.shift


def hook(*_):
    return None


def parametrize(layer):
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Identity())


CHANGES = [
    (lambda m: m.active.__setitem__(0, "b"), "model.active[0] 'a' -> 'b'"),
    (lambda m: m.active.append("b"), "model.active 1 -> 2 entries"),
    (lambda m: m.scaling.update(a=4.0), "model.scaling['a'] 2.0 -> 4.0"),
    (lambda m: m.scaling.pop("a"), "model.scaling['a'] was removed"),
    (lambda m: m.terms.update(two=2.0), "model.terms 1 -> 2 entries"),
    (lambda m: m.skipped.add("a"), "model.skipped {'none'} -> "),
    (lambda m: setattr(m, "table", m.table * 2), "model.table was replaced"),
    (lambda m: setattr(m, "table", m.table[:1]), "model.table was replaced"),
    (lambda m: setattr(m, "offset", m.offset * 2), "model.offset was replaced"),
    (lambda m: m.temperature.mul_(2), "model.temperature 1.0 -> 2.0"),
    (lambda m: setattr(m, "extra", torch.ones(4)), "model.extra None -> a Tensor"),
    (lambda m: setattr(m, "late", True), "model.late was set to True"),
    (lambda m: setattr(m, "power", 2), "model.power was set to 2"),
    (lambda m: setattr(m.config, "shift", 2.0), "model.config.shift 1.0 -> 2.0"),
    (lambda m: setattr(m, "config", Config(2.0)), "model.config.shift 1.0 -> 2.0"),
    (lambda m: setattr(m.slotted, "shift", 2.0), "model.slotted.shift 1.0 -> 2.0"),
    (lambda m: setattr(m.space, "on", 2), "model.space.on 1 -> 2"),
    (lambda m: setattr(m.flags, "on", 2), "model.flags.on 1 -> 2"),
    (lambda m: m.layers.__setitem__(1, nn.ReLU()), "model.layers.1 was replaced: GELU -> ReLU"),
    (lambda m: m.layers.append(nn.ReLU()), "model.layers._modules 3 -> 4 entries"),
    (lambda m: setattr(m.layers[2], "p", 0.5), "model.layers.2.p 0.0 -> 0.5"),
    (lambda m: m.adapters.pop("a"), "model.adapters.a was removed"),
    (lambda m: m.eval(), "model mode 'train' -> 'eval'"),
    (lambda m: m.layers.register_forward_hook(hook), "model.layers._forward_hooks 0 -> 1 entries"),
    (lambda m: setattr(m.layers[1], "forward", abs), "model.layers.1.forward was set to a "),
    (lambda m: parametrize(m.layers[0]), "model.layers.0.__class__ Linear -> ParametrizedLinear"),
]


@pytest.mark.parametrize(("change", "expected"), CHANGES, ids=[text for _, text in CHANGES])
def test_a_change_to_what_the_forward_pass_read_is_named(change, expected):
    model = Adapted()
    guard, alive = serving(model, X), [*model.modules(), model.table, model.offset]
    change(model)
    assert told(guard)[0].startswith(expected), alive


HARMLESS = {
    "an attribute that is not read": lambda m: setattr(m, "requests", 5),
    "a tensor that is not read": lambda m: setattr(m, "unused_table", torch.ones(4)),
    "a module that did not run": lambda m: setattr(m, "head", nn.ReLU()),
    "a new module": lambda m: setattr(m, "second_head", nn.ReLU()),
    "another entry": lambda m: m.scaling.update(b=9.0, c=1.0),
    "another adapter": lambda m: (m.adapters.update({"c": nn.ReLU()}), m.adapters.pop("b")),
    "unread settings": lambda m: [setattr(c, "path", "") for c in (m.config, m.slotted)],
    "unread flags": lambda m: [setattr(c, "unread", 2) for c in (m.space, m.flags)],
    "equal values": lambda m: vars(m).update(active=["a"], terms={"one": float("1")}),
    "an equal configuration": lambda m: setattr(m, "config", Config()),
    "an equal layer": lambda m: m.layers.__setitem__(1, nn.GELU()),
    "another view of the same": lambda m: setattr(m, "table", m.table.view(4)),
    "an update in place": lambda m: m.load_state_dict(Adapted().state_dict()),
    "a call with another shape": lambda m: m(torch.ones(7, 4)),
    "a cache that the graph fills": lambda m: m.cache.clear(),
    "a change that is undone": lambda m: m.eval().train(),
    "a copy": copy.deepcopy,
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_any_other_change_is_no_alarm(change):
    model = Adapted()
    guard = serving(model, X)
    change(model)
    guard.replayed()
    assert told(guard) == []
    model.layers[0].bias = None
    assert told(guard) == ["model.layers.0.bias was replaced"]


def test_code_and_its_global_variables_count(monkeypatch):
    model = Adapted()
    guard = serving(model, X)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "GAIN", 2.0)
        patch.setattr(Adapted, "power", 2)
        patch.setattr(nn.GELU, "forward", hook)
        assert {change.subject.rpartition(".")[2] for change in guard.changes()} == {
            *("GAIN", "power", "forward")
        }
    with nn.modules.module.register_module_forward_hook(hook):
        assert "_global_forward_hooks 0 -> 1" in told(guard)[0]
    assert told(guard) == []


def test_a_tensor_inside_a_wrapper_counts():
    from torch.testing._internal.two_tensor import TwoTensor

    model = nn.Identity()
    model.table = TwoTensor(torch.ones(4), torch.ones(4))
    guard, old = guarded(lambda: model.table * 2), model.table.a
    model.table.a = old.clone()
    assert told(guard) == ["model.table.a was replaced"]


def test_what_another_thread_reads_meanwhile_is_not_the_graphs():
    other = nn.Dropout(0.0)
    thread = threading.Thread(target=other, args=[X])
    guard = guarded(lambda: (thread.start(), thread.join(), -X))
    other.p = 0.5
    assert told(guard) == []


def test_a_module_that_runs_only_in_the_backward_pass_counts():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0))
    loss = checkpoint(model, X.clone().requires_grad_(), use_reentrant=True).sum()
    guard = guarded(loss.backward)
    model[1].p = 0.5
    assert "model.1.p 0.0 -> 0.5" in told(guard)


def test_no_class_stays_changed_even_if_the_step_raises():
    classes = nn.Module, torch.optim.Optimizer, Config, argparse.Namespace
    before, model = [dict(vars(cls)) for cls in classes], Adapted()
    with pytest.raises(ZeroDivisionError):
        guarded(lambda: (model(X), 1 / 0))
    assert [dict(vars(cls)) for cls in classes] == before


def test_nothing_that_was_read_is_kept_alive():
    model = Adapted()
    model.layers.parent = [model]
    guard = serving(model, X)
    references = [weakref.ref(each) for each in (model, model.table, model.config, model.layers)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert {change.cause for change in guard.changes()} == {"memory"}


def test_a_module_that_replays_its_own_graph_may_have_hooks_and_a_new_forward():
    model = nn.Linear(4, 4)
    guard = serving(model, X)
    model.forward = lambda x: guard.changes()
    model.register_forward_hook(hook)
    assert len(guard.changes()) == 2
    assert model(X) == ()


@pytest.fixture
def training():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    optimizer = Descent(model.parameters())

    def backward():
        optimizer.zero_grad()
        model(X).sum().backward()

    return model, optimizer, backward


def test_the_settings_of_an_optimizer_that_stepped_count(training):
    model, optimizer, backward = training
    backward(), optimizer.step()
    guard = guarded(lambda: (backward(), optimizer.step()))
    optimizer.zero_grad()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert told(guard) == []
    optimizer.step(), scheduler.step()
    assert told(guard)[0].startswith("optimizer lr (group 0) 0.001 -> 0.0005"), model


def test_gradients_count_if_the_optimizer_steps_outside(training):
    model, optimizer, backward = training
    guard = guarded(backward)
    pairs = guard.gradients()
    assert [id(parameter) for parameter, _ in pairs] == list(map(id, model.parameters()))
    optimizer.step(), optimizer.zero_grad(set_to_none=False)
    assert told(guard) == []
    optimizer.zero_grad()
    assert told(guard)[0].startswith("model.0.weight.grad was set to None")
    model(X).sum().backward()
    assert told(guard)[0].startswith("model.0.weight.grad was replaced")
    for parameter, gradient in pairs:
        parameter.grad = gradient
    assert told(guard) == []


def test_state_that_the_capture_creates_is_reported_from_the_second_replay_on(training):
    _, optimizer, backward = training
    guard = guarded(lambda: (backward(), optimizer.step()))
    guard.before_replay()
    assert told(guard)[0].startswith("optimizer state was created by the captured code")


def test_a_count_on_the_host_is_reported_from_the_second_replay_on():
    class Counting(nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return x * self.steps

    for warm_ups in range(2):
        model = Counting()
        for _ in range(warm_ups):
            model(X)
        guard = serving(model, X)
        guard.before_replay()
        assert told(guard)[0].startswith("model.steps ")
        assert told(guard)[0].endswith("during the capture, and no replay changes it again")


def test_a_learnt_change_gives_one_warning_and_a_finding_for_all_graphs(monkeypatch):
    monkeypatch.setattr(registry, "_findings", {})
    model, launches = Adapted(), []
    guards = [serving(model, X, strict=False) for _ in range(3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for model.scaling["a"] in 4.0, 5.0, 6.0:
            for guard in guards:
                guard.replay(launches.append, guard.changes())
    assert launches == [()] * 9
    assert [each.category for each in caught] == [IdentityWarning]
    assert "model.scaling['a']  2.0 -> 4.0" in str(caught[0].message)
    (finding,) = (f for f in identity.audit.report().findings if f.code.startswith("graph-dep"))
    assert (finding.file, finding.line) == ("train.py", 41)
    assert "model.scaling['a'] 2.0 -> 4.0" in finding.message


def test_a_value_that_is_set_anew_in_every_step_is_still_checked():
    model = Adapted()
    guard = serving(model, X)
    for step in range(3000):
        model.scaling["a"] = float("2" if step % 700 else "3")
        assert len(guard.changes()) == (not step % 700)


def test_a_compile_during_the_capture_is_as_it_would_be():
    from identity.graph.dependencies.learning import Learning
    from identity.graph.memory.allocations import Usage

    model = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    learning = Learning(lambda tensor: None)
    try:
        results = compiled(X), compiled(X)
        names = learning.stop([], lambda _: {})
    finally:
        learning.close()
    assert results[1].equal(model(X))
    assert names[model[0].weight.data_ptr()].endswith("0.weight")
    assert learning.finish(Usage([], names)).advanced == []
    assert "__getattribute__" not in vars(nn.Module)


def test_a_value_that_raises_when_it_is_looked_into_is_a_finding_and_the_step_goes_on():
    from identity.graph.dependencies.learning import Learning
    from identity.graph.memory.allocations import Usage

    class Endless(list):
        def __len__(self):
            raise OverflowError

    model, learning = nn.Identity(), Learning(lambda tensor: None)
    vars(model)["stream"] = stream = Endless()
    assert model.stream is stream
    learning.stop([], lambda _: {})
    (finding,) = learning.finish(Usage([])).unreadable
    assert "Identity.stream raised OverflowError" in finding.message


class Running(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.tables = step, {}
        self.listed = nn.ModuleList([nn.Tanh(), nn.ReLU()])
        self.named = nn.ModuleDict({"a": nn.Tanh()})
        self.options = collections.UserDict(scale=1, unread=1)

    def forward(self, x):
        return self.step(self, x)


def cached(module, x):
    if x.shape not in module.tables:
        module.tables[x.shape] = torch.ones(x.shape)
    return x * module.tables[x.shape]


def append(module):
    module.listed.append(nn.SiLU())


def add(module):
    module.named["b"] = nn.SiLU()


@pytest.mark.parametrize(
    ("step", "change", "matters"),
    [
        (lambda m, x: m.listed[0](x), append, False),
        (lambda m, x: m.listed[-1](x), append, True),
        (lambda m, x: x * len(m.listed), append, True),
        (lambda m, x: [layer(x) for layer in m.listed[1:]], append, True),
        (lambda m, x: m.named["a"](x), add, False),
        (lambda m, x: x * ("b" in m.named), add, True),
        (lambda m, x: [m.named[key](x) for key in m.named.keys()], add, True),  # noqa: SIM118
        (lambda m, x: [layer(x) for layer in m.named.children()], add, True),
        (lambda m, x: m.train(), lambda m: setattr(m, "new", nn.SiLU()), False),
        (cached, lambda m: m(torch.ones(7)), False),
        (cached, lambda m: m.tables.update({X.shape: -X}), True),
        (lambda m, x: x * m.tables.get(len(x), 1), lambda m: m.tables.update({3: 2}), True),
        (lambda m, x: x * m.options["scale"], lambda m: m.options.update(unread=2), False),
        (lambda m, x: x * m.options["scale"], lambda m: m.options.update(scale=2), True),
        (lambda m, x: m.named.a.forward(x), lambda m: m.named.a.register_forward_hook(hook), False),
    ],
)
def test_a_container_counts_as_far_as_it_was_used(step, change, matters):
    model = Running(step)
    model(X)
    guard, alive = serving(model, X), list(model.tables.values())
    change(model)
    assert bool(told(guard)) == matters, alive


def test_a_method_that_is_reached_through_super_counts(monkeypatch):
    class Derived(Adapted):
        def forward(self, x):
            return -super().forward(x)

    guard = serving(model := Derived(), X)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert told(guard)[0].endswith("GAIN 1.0 -> 2.0"), model


def test_an_argument_counts_only_for_what_the_call_changes_in_it():
    class Cache:
        def __init__(self):
            self.length, self.scale = 0, 1

    class Decoder(nn.Module):
        def forward(self, x, cache):
            cache.length += 1
            return x * cache.length * cache.scale

    model, cache = Decoder(), Cache()
    guard = serving(model, X, cache)
    cache.scale = 2
    assert told(guard) == []
    guard.before_replay()
    assert told(guard) == ["cache.length 0 -> 1 during the capture, and no replay changes it again"]


def test_a_count_that_the_program_keeps_on_one_of_pytorchs_modules_is_reported():
    layer = nn.Identity()
    layer.calls = 0

    def step():
        layer.calls += 1
        return X * layer.calls

    guard = guarded(step)
    guard.before_replay()
    assert told(guard)[0].startswith("layer.calls 0 -> 1 during the capture")


def test_validating_between_steps_is_no_alarm_under_ddp(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        for _ in range(2):
            model(X).sum().backward()
        guard = guarded(lambda: model(X).sum().backward())
        with torch.no_grad():
            model(X)
        assert told(guard) == []
        with model.no_sync():
            assert told(guard) == ["model.require_backward_grad_sync True -> False"]
    finally:
        torch.distributed.destroy_process_group()
