"""What agree() makes of the values that configurations hold."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import re
import threading
import types
from pathlib import Path

import attrs
import pytest

pytest.importorskip("torch")

import numpy as np
import torch

from identity.audit.ranks.agree import _covers, disagreements
from identity.audit.ranks.model import Rank
from identity.audit.ranks.values import of_values
from identity.errors import InputError

Pair = collections.namedtuple("Pair", "lr seed")
Mode = enum.Enum("Mode", "FAST EXACT")
Stage = enum.Enum("Stage", "TRAIN")
Data = dataclasses.make_dataclass("Data", ["lr", "seed"])
Slots = dataclasses.make_dataclass("Slots", ["lr", "seed"], frozen=True, slots=True)
Attrs = attrs.make_class("Attrs", ["lr", "seed"], slots=True)


class Plain:
    def __init__(self, lr, seed):
        self.lr, self.seed = lr, seed

    def __getstate__(self):
        return {}

    @functools.cached_property
    def double(self):
        return 2 * self.lr


class Table(dict):
    def __init__(self, lr, seed):
        super().__init__(seed=seed)
        self.lr = lr


def rank(value, ignore=()):
    def is_wanted(name):
        return not any(_covers(pattern, name) for pattern in ignore)

    return Rank(dict(of_values({"c": value}, [0, 1], is_wanted)), None, "node")


def differences(usual, odd, ignore=()):
    ranks = rank(usual, ignore), rank(odd, ignore)
    lines = [line.removeprefix("rank 1 (node): ") for line in disagreements(enumerate(ranks))]
    assert lines or ranks[0].shared_digest == ranks[1].shared_digest
    return lines


def constants(**settings):
    return type("Constants", (), settings)


@pytest.mark.parametrize(
    "make",
    [
        *(Data, Slots, Attrs, Plain, Pair, Table, dict, argparse.Namespace, types.SimpleNamespace),
        *(constants, lambda **settings: constants(**settings)()),
    ],
)
def test_a_difference_names_its_field_and_ignore_reaches_it(make):
    usual, odd = ({"stages": [make(lr=lr, seed=1)]} for lr in (0.1, 0.2))
    assert differences(usual, odd) == ["value c.stages[0].lr 0.2, 1 other: 0.1"]
    assert differences(usual, odd, ["value c.stages[0].lr"]) == []
    assert differences(usual, odd, ["*.stages"]) == []


class Scaled(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self._factor = factor


def distinct_values():
    relu, functional = torch.nn.ReLU(), torch.nn.functional
    callables = (torch.relu, torch.tanh, functional.relu, functional.silu, Scaled(1), Scaled(2))
    return [
        *(None, 1, 1.0, True, "1", b"1", bytearray(b"1"), 1j, 0.0, -0.0, float("nan"), 0.1),
        *(np.float32(0.1), np.longdouble(1), np.datetime64(1, "s"), np.timedelta64(1, "s")),
        *(Path("1"), "PosixPath('1')", Path("x" * 99), Path("x" * 100), range(1), slice(1)),
        *(torch.float16, "torch.float16", torch.bfloat16, np.float16, np.dtype("float16")),
        *(torch.device("cuda", 0), torch.device("cuda", 1), torch.channels_last),
        *(Mode.FAST, Mode.EXACT, Stage.TRAIN, datetime.timedelta(1), datetime.date(1, 1, 1)),
        *({}, [], set(), {1}, {"1"}, [1], {0: 1}, [{"a": 1}], {0: {"a": 1}}, [1, 2], Pair(1, 2)),
        *({Path("x" * 99)}, {Path("x" * 100)}, {Slots(1, 2): 0}, {Slots(2, 1): 0}),
        *(Data(1, 2), Slots(1, 2), {"lr": 1, "seed": 2}, argparse.Namespace()),
        *(np.zeros(2), np.zeros((1, 2)), np.zeros(2, int), np.eye(99), np.eye(99)[::-1]),
        *(np.array([Path("a")]), np.array([Path("b")]), np.ma.array([0.0, 0.0], mask=[0, 1])),
        *(re.compile("a" * 300), re.compile("a" * 301), len, max, np.add, torch.relu, rank),
        *(functools.partial(max, 1), functools.partial(max, 2), torch.optim.SGD, torch.optim.Adam),
        *(torch.nn.ReLU(), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Dropout(0.2)),
        *(Scaled(1), Scaled(2), torch.nn.Sequential(relu), torch.nn.Sequential(relu, relu)),
        *(constants(act=item) for item in callables),
        *(constants(act=functools.partial(max, n)) for n in (1, 2)),
        *(Data(torch.ones(1), 0), Data(torch.zeros(1), 0)),
    ]


def test_no_two_values_are_called_the_same_and_each_agrees_with_its_twin():
    def compared(value):
        return frozenset((name, fact.value) for name, fact in rank(value).facts.items())

    found = list(map(compared, distinct_values()))
    assert found == list(map(compared, distinct_values()))
    assert [v for v, f in zip(distinct_values(), found, strict=True) if found.count(f) > 1] == []


def test_equal_values_agree_however_they_came_about():
    asked = Plain(1, 2)
    assert asked.double == 2
    nan = float("nan")
    for usual, odd in [
        ({"a": 1, "b": {8, 0}}, {"b": frozenset([0, 8]), "a": 1}),
        ([1, 0.5, True, "a"], [np.int64(1), np.float32(0.5), np.True_, np.str_("a")]),
        ({(1, 2): 0}, {(np.int64(1), 2): 0}),
        (Data(nan, np.array([nan])), Data(-nan, np.array([-nan]))),
        (np.eye(2, 3), np.asfortranarray(np.eye(2, 3))),
        (Plain(1, 2), asked),
    ]:
        assert differences(usual, odd) == []


def test_enums_and_named_tuples_keep_their_released_digest():
    assert rank(Mode.EXACT).shared_digest == rank(2).shared_digest
    assert rank([Pair(Mode.FAST, 2)]).shared_digest == rank([(1, 2)]).shared_digest
    assert list(rank({Pair(1, 2): 0}).facts) == ["value c[Pair(lr=1, seed=2)]"]


def test_an_attribute_that_a_dataclass_does_not_declare_is_compared():
    odd = Data(1, 2)
    odd.warmup = 5
    assert differences(Data(1, 2), odd) == ["value c.warmup 5, 1 other: absent"]


def test_a_module_inside_a_configuration_is_compared_by_its_weights():
    usual, odd = (Data(0.1, torch.nn.Linear(2, 2, bias=False)) for _ in range(2))
    (line,) = differences(usual, odd)
    assert line.startswith("value c.seed.weight float32[2, 2] ")


def test_an_ignored_module_still_names_the_state_of_its_optimizer():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Optimizer.__new__(torch.optim.SGD)  # Its __init__ imports Dynamo.
    optimizer.param_groups, optimizer.state = [{"params": [model.bias]}], {model.bias: {"step": 1}}
    names = rank({"model": model, "o": optimizer}, ["value c.model"]).facts
    assert "value c.o step of c.model.bias" in names
    assert "value c.model.bias" not in names


def test_two_values_of_one_name_are_both_compared():
    found = of_values({"a.b": 1, "a": {"b": 2}}, [0], lambda name: True)
    assert sorted(fact.shown for fact in dict(found).values()) == ["1", "2"]


@dataclasses.dataclass(init=False)
class Unset:
    lr: float = property(lambda self: 1 / 0)


def cycle():
    config = argparse.Namespace(stages=[])
    config.stages.append(config)
    return config


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (object, " cannot be compared: this object has no attributes to compare"),
        (threading.Lock, " cannot be compared: a lock does not show its state"),
        (lambda: lambda: 1, " cannot be compared: .*<lambda> is a lambda or a local function"),
        (lambda: functools.cache(lambda: 1), " cannot be compared: .* is a lambda or a local"),
        (lambda: {torch.ones(1)}, " cannot be compared: a Tensor cannot be a key or a member"),
        (Unset, " cannot be compared: reading it raised ZeroDivisionError: division by zero"),
        (cycle, r".stages\[0\] cannot be compared: it leads back to value c.seed$"),
        (lambda: functools.reduce(lambda a, _: [a], range(2000), 1), ".* is nested too deeply"),
    ],
)
def test_what_cannot_be_compared_is_named_unless_it_is_ignored(make, reason):
    with pytest.raises(InputError, match=f"^value c.seed{reason}"):
        rank(Data(1, make()))
    assert differences(Data(1, make()), Data(1, 2), ["value c.seed"]) == []


def test_a_secret_is_compared_and_not_shown():
    def config(n):
        url = f"postgres://me:hunter{n}{'x' * 99}@db"
        return argparse.Namespace(hub_token=f"hunter{n}", to=[{"url": url}], pad_token_id=n)

    *secrets, number = differences(config(1), config(2))
    assert [line.split()[1:4] for line in secrets] == [
        [name, "not", "shown"] for name in ("c.hub_token", "c.to[0].url")
    ]
    assert "hunter" not in "".join(secrets)
    assert number == "value c.pad_token_id 2, 1 other: 1"


def test_a_secret_in_a_key_is_compared_and_not_shown():
    usual, odd = ({f"https://data/a?sig=hunter{n}": 0.5} for n in (1, 2))
    lines = differences(usual, odd)
    failed = Rank({}, "value c['s3://me:hunter@data'] cannot be compared", "node")
    assert len(lines) == 2
    assert "hunter" not in "".join([*lines, *disagreements([(0, failed)])])


def test_pydantics_extra_fields_count_and_how_a_field_was_set_does_not():
    pydantic = pytest.importorskip("pydantic")

    class Model(pydantic.BaseModel, extra="allow"):
        lr: float = 0.1

    assert differences(Model(), Model(lr=0.1)) == []
    assert differences(Model(x=1), Model(x=2)) == ["value c.x 2, 1 other: 1"]


def test_omegaconf_is_resolved_and_a_missing_value_is_named():
    create = pytest.importorskip("omegaconf").OmegaConf.create
    config = create({"lr": 0.1, "of": ["${lr}"], "out": "???"})
    assert differences(config, {"lr": 0.1, "of": [0.1]}, ["value c.out"]) == []
    with pytest.raises(InputError, match=r"value c\.out cannot be .* Missing mandatory value"):
        rank(config)


@pytest.mark.slow
def test_the_configurations_of_transformers_and_peft(tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def config(n, local_rank):
        args = transformers.TrainingArguments(tmp_path, seed=n, local_rank=local_rank, use_cpu=True)
        llama = transformers.LlamaConfig(my_own=n)
        lora = peft.LoraConfig(target_modules=["q", f"{n}"])
        generation = transformers.GenerationConfig()
        generation._original_object_hash = local_rank  # It is a hash of text, so it is salted.
        return {"args": args, "llama": llama, "lora": lora, "generation": generation}

    assert differences(config(1, 0), config(1, 1)) == []
    named = [line.split()[1] for line in differences(config(1, 0), config(2, 1))]
    assert named == ["c.args.seed", "c.llama.my_own", "c.lora.target_modules"]
