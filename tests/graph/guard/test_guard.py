"""The guard's decisions, on real PyTorch storages in host memory. These need no GPU."""

import collections
import dataclasses
import threading
from types import SimpleNamespace

import pytest

import identity
from identity import IdentityWarning, StaleGraphError, policies
from identity.cuda import contexts, device
from identity.errors import InputError
from identity.graph import LaunchSet, captured
from identity.graph.guard import monitors, watching
from identity.graph.guard.guard import Guard
from identity.graph.memory import allocations
from identity.graph.memory.allocations import Binding
from tests.graph.support import set_data, told

torch = pytest.importorskip("torch")
from identity.graph.memory import torch as torch_memory  # noqa: E402

NO_LAUNCHES = LaunchSet(())


def guard(uses=None, watch=None, **keywords):
    """The guard of a graph in which one kernel uses these tensors, and all that are watched."""
    watchers = watching.watchers(watch).values
    named = [*(uses or {}).items(), *(pair for w in watchers for pair in w.tensors())]
    bindings = {
        t.data_ptr(): Binding(
            torch_memory.track_storage(t.untyped_storage()), name, True, {0: "k"}, {t.data_ptr()}
        )
        for name, t in reversed(named)
        if isinstance(t, torch.Tensor) and t.ndim and "unused" not in name
    }
    keywords = {"place": "train.py:41", "locator": lambda: lambda address: None, **keywords}
    made = Guard(NO_LAUNCHES, list(bindings.values()), watchers=watchers, **keywords)
    assert made.changes() == made.changes() == ()
    return made


@pytest.fixture
def trained():
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2, bias=False)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return [model, optimizer]


@pytest.mark.parametrize(
    ("change", "what"),
    [
        (lambda held: held.clear(), "was freed"),
        (lambda held: held[0].resize_(1 << 20), "was moved by a resize"),
        (lambda held: held[0].untyped_storage().resize_(0), "was freed"),
        (lambda held: held[0].set_(torch.ones(8)), "was freed"),
        (lambda held: setattr(held[0], "data", torch.ones(8)), "was freed"),
    ],
)
def test_the_end_of_a_storage_is_seen_whichever_thread_ends_it(change, what):
    held = [torch.ones(8)]
    made = guard({"x": held[0]})
    thread = threading.Thread(target=change, args=[held])
    thread.start()
    thread.join()
    assert told(made) == [f"x {what}"]


def test_a_free_while_an_exception_is_in_flight_is_seen_and_leaves_it_alone():
    held = [torch.ones(8)]
    made = guard({"x": held[0]})
    with pytest.raises(RuntimeError, match="invalid for input of size 8"):
        held.pop().view(7)
    assert told(made) == ["x was freed"]


def test_an_alias_keeps_a_storage_sound_and_graphs_share_its_allocation():
    x = torch.ones(8)
    first, second, alias = guard({"x": x}), guard({"x": x}), x[2:]
    assert first.bindings[0].allocation is second.bindings[0].allocation
    del x
    alias.mul_(2)
    assert told(first) == []
    del alias
    assert told(first) == told(second) == ["x was freed"]


def test_values_are_watched_however_they_are_held():
    @dataclasses.dataclass
    class Config:
        tiles: list
        dtype: object = torch.float32
        clip: float = float("nan")

    config, scale = Config([32, 64]), 2.0
    watch = {"config": config, "scale": lambda: scale, "steps": 4}
    made = guard(watch=watch)
    config.tiles[1], config.dtype, scale, watch["steps"] = 128, torch.half, 3.0, 5
    assert told(made) == [
        "config.tiles[1] 64 -> 128",
        "config.dtype torch.float32 -> torch.float16",
        "scale 2.0 -> 3.0",
        "watch['steps'] 4 -> 5",
    ]
    config.tiles[1], config.dtype, scale, watch["steps"] = 64, torch.float32, 2.0, 4
    assert told(made) == []


def test_a_function_that_gives_another_tensor_or_none_is_a_change():
    held = {"x": torch.ones(8)}
    old, made = held["x"], guard(watch={"x": lambda: held["x"]})
    old.add_(1)
    assert told(made) == []
    held["x"] = old.clone()
    assert told(made) == ["x was replaced"]
    del held["x"]
    assert told(made) == ["something that is watched cannot be read: KeyError('x')"]


@pytest.mark.parametrize(
    ("old", "new"), [((32, 64), (64, 64)), ([32], [64]), (torch.float32, torch.half)]
)
def test_any_entry_of_a_watched_dict_can_be_replaced(old, new):
    settings = {"entry": old}
    made = guard(watch=settings)
    settings["entry"] = new
    assert [change.cause for change in made.changes()] == ["value"]


def test_slots_and_deques_are_followed():
    class Settings:
        __slots__ = ("recent", "scale", "unset")

    settings = Settings()
    settings.recent, settings.scale = collections.deque([1], maxlen=1), 2
    made = guard(watch={"s": settings})
    settings.recent.append(5)
    settings.scale = 3
    assert told(made) == ["s.recent[0] 1 -> 5", "s.scale 2 -> 3"]


def test_an_iterator_is_watched_for_what_it_gives(trained):
    model = trained[0]
    made, old = guard(watch=model.parameters()), model[0].weight.data
    set_data(model[0].weight)
    assert told(made) == ["watched Parameter 0 was replaced"], old


def test_a_model_and_an_optimizer_inside_another_object_are_watched(trained):
    model, optimizer = trained
    trainer, old = SimpleNamespace(model=model, optimizer=optimizer), model[1].running_mean
    uses = {"mean": old, "state": optimizer.state[model[0].weight]["exp_avg"]}
    made = guard(uses, watch={"trainer": trainer})
    model[0].weight.data.add_(1)
    assert told(made) == []
    model[1].eval().running_mean = old.clone()
    assert told(made) == [
        "trainer.model.1.running_mean was replaced",
        "trainer.model.1.training True -> False",
    ]


def test_a_value_that_can_never_change_is_refused():
    with pytest.raises(InputError, match="lambda: scale"):
        watching.watchers(0.5)


def test_on_stale_raises_warns_once_or_calls_back():
    settings, errors = {"on": 1}, []
    raising, warning, calling = (
        guard(watch=[settings], on_stale=way) for way in ("raise", "warn", errors.append)
    )
    settings["on"] = 2
    with pytest.raises(StaleGraphError):
        raising.before_replay()
    with pytest.warns(IdentityWarning, match="replayed anyway"):
        warning.before_replay()
    warning.before_replay()
    calling.before_replay()
    assert errors[0].changes == calling.changes() != ()
    with pytest.raises(StaleGraphError):
        warning.check()


def test_stale_replays_are_in_the_report_with_their_count_and_cause(monkeypatch):
    monkeypatch.setattr(captured, "stale", collections.Counter())
    clean, settings = identity.audit.report(), {"on": 1}
    warning = guard(watch=[settings], on_stale="warn")
    mending = guard(watch=[settings], on_stale=lambda _: settings.update(on=1))
    raising = guard(watch=[settings])
    warning.before_replay()
    with pytest.warns(IdentityWarning):
        for settings["on"] in range(2, 12):
            warning.before_replay()
    with pytest.raises(StaleGraphError):
        raising.before_replay()
    mending.before_replay()
    del warning, mending, raising
    report = identity.audit.report()
    [finding] = [finding for finding in report.findings if finding.code == "stale-replay"]
    assert "replayed 10 times" in finding.message and "1 -> 2" in finding.message
    [change] = [c for c in identity.audit.compare(clean, report) if c.area == "replay"]
    assert (change.before, change.after, change.matters) == ("none", "10 stale replays", True)


def test_a_policy_matters_while_it_differs_from_the_captured_one():
    policies.declare("numerics", policies.Contracts(["tf32"]))
    declared = monitors.policies(policies.live(), NO_LAUNCHES, None)
    made = guard(monitors=[declared, monitors.torch_settings(ignored=())])
    policies.declare("later", policies.Contracts([]))
    policies.declare("numerics", policies.Contracts(["tf32"], revision=2))
    assert told(made) == ["policy numerics revision: 1 -> 2"]
    policies.withdraw("numerics")
    assert told(made) == ["policy numerics was withdrawn"]
    policies.declare("numerics", policies.Contracts(["tf32"]))
    with torch.backends.cudnn.flags(enabled=False):
        assert told(made)[0].startswith("policy torch cudnn: True -> False")
    assert told(made) == []


def test_a_pinned_stream_is_required_from_the_first_check_on():
    current = [0]
    pin = monitors.stream(0x10, lambda: current[0])
    made = Guard(NO_LAUNCHES, [], place="", locator=None, monitors=[pin])
    assert told(made) == ["the stream 0x10 -> 0x0"]
    current[0] = 0x10
    assert told(made) == []


@pytest.mark.parametrize(("size", "accepted"), [(64, True), (32, False), (None, False)])
def test_rebind_accepts_only_memory_that_is_as_large(size, accepted):
    old, new = allocations.flagged(4096, 64, "old"), size and allocations.flagged(4096, size, "new")
    binding = Binding(old, "x", True, {0: "k"}, {4096})
    made = Guard(NO_LAUNCHES, [binding], place="", locator=lambda: lambda address: new)
    allocations.end(old)
    if accepted:
        made.rebind()
        assert told(made) == []
        allocations.end(new)
    else:
        with pytest.raises(StaleGraphError, match="nothing as large"):
            made.rebind()
    assert told(made) == ["x was freed"]


def test_an_index_finds_only_the_living_and_forgets_the_dead():
    index = allocations.Index()
    for start in range(512, 512 * 5000, 512):
        allocations.end(index.add(allocations.flagged(start, 256, "small")))
    large = index.add(allocations.flagged(256, 1 << 30, "large"))
    assert len(list(index)) <= 1024
    assert (index.find(255), index.find(1 << 29), index.find(1 << 31)) == (None, large, None)


@pytest.mark.parametrize(
    ("selects_device", "expected"), [(True, []), (False, ["the current device 1 -> 0"])]
)
def test_another_current_device_matters_unless_a_replay_selects_its_own(
    selects_device, expected, monkeypatch
):
    current, devices = [11], {10: 0, 11: 1, 12: 1}

    def driver(name, context=None):
        answers = {"cuCtxGetCurrent": current[0], "cuCtxGetDevice": devices[current[0]]}
        return answers.get(name, context)

    for module in (contexts, device):
        monkeypatch.setattr(module, "call", driver)
    changes = monitors.context(selects_device).changes
    current[0] = 10
    assert list(map(str, changes())) == expected
    current[0] = 12
    assert [change.subject for change in changes()] == ["the context"]
