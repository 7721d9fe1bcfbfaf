"""agree() of tensors, modules and optimizers. One job of four ranks answers all the questions."""

import json
import re
import socket

import pytest

pytest.importorskip("torch")

import torch

from identity import IdentityWarning
from identity.audit.ranks.model import Rank
from identity.audit.ranks.values import of_values
from identity.errors import InputError
from identity.records import incidental, record
from tests.support import finish, start

PRELUDE = """
import json, warnings, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

rank, size, meeting, device = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4]
torch.set_num_threads(1)
dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=size)
odd, said, sent, all_gather = rank == size - 1, {}, [], dist.all_gather
dist.all_gather = lambda into, mine, **k: sent.append(len(mine)) or all_gather(into, mine, **k)

def ask(case, values, **keywords):
    sent.clear()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", identity.IdentityWarning)
        try:
            said[case] = identity.agree(values, **keywords)
        except identity.DisagreementError as error:
            said[case] = str(error)
        except identity.InputError as error:
            said[case] = f"InputError: {error}"
    said[f"{case}: sent"] = sent[:]
    said[f"{case}: warned"] = [str(w.message) for w in heard if "agree()" in str(w.message)]

def net(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), *more, nn.Linear(5, 2)).to(device)

def trained(model, make=torch.optim.Adam, **keywords):
    optimizer = make(model.parameters(), lr=0.5, **keywords)
    torch.manual_seed(rank)
    model(torch.randn(8, 4, device=device)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}

def flip(tensor):
    if odd:
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        local.detach().view(-1).view(torch.int32)[0] ^= 1

job = trained(DDP(model := net()))
ask("same", job)
flip(weight := model[1].weight)
ask("weight", job)
ask("state_dict", {"saved": [model.state_dict(), job["optimizer"].state_dict()]})
ask("ignored", job, ignore=["*.1.weight"])
flip(weight)
flip(job["optimizer"].state[weight]["exp_avg"])
ask("state", job)
ask("state alone", {"optimizer": job["optimizer"]})
"""
ON_THE_CPU = """
from identity.audit import gather
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

# Describing the process takes most of a call's time, and the cases above have covered it.
gather.runtime = lambda runtime=gather.runtime(): runtime
ask("wrapped", {"model": job["model"] if odd else model})
ask("lr", {"optimizer": torch.optim.Adam(model.parameters(), lr=torch.tensor(0.5 + odd))})
job = trained(DDP(net(nn.BatchNorm1d(5))))
ask("statistics", job)
ask("no statistics", job, ignore=["value *.running_*"])
many = nn.ParameterList(torch.full([2], 1.0 * odd) for _ in range(300))
ask("many", {"model": many, "x": torch.tensor(rank == 1)})
ask("lazy", {"model": nn.LazyLinear(2)})
ask("meta", {"model": nn.Linear(2, 2, device="meta" if odd else "cpu")}, ignore="*.bias")

line = init_device_mesh("cpu", (4,))
grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
ask("fsdp2", trained(fully_shard(net(), mesh=line)))
ask("hsdp", job := trained(fully_shard(net(), mesh=grid)))
flip(job["model"][0].weight), flip(job["optimizer"].state[job["model"][0].bias]["exp_avg"])
ask("hsdp drift", job)
ask("hsdp ignored", job, ignore=["*.0.weight", "*.0.bias"])

def placed(value, mesh, *placements):
    return {"x": DTensor.from_local(torch.full([2, 2], 1.0 * value), mesh, placements)}

ask("partial", placed(rank, grid, Replicate(), Partial()))
ask("replicated", placed(odd, line, Replicate()))
ask("placement", placed(0, line, Shard(int(odd))))
ask("submesh", placed(rank % 2, grid["shard"], Shard(0)))
ask("submesh drift", placed(odd, grid["shard"], Shard(0)))
ask("outside", placed(rank // 2, DeviceMesh("cpu", [0, 1]), Replicate()))

host = torch.device("cpu")
ask("fsdp1", job := trained(FSDP(net(), device_id=host)))
ask("fsdp1 in pairs", {"other": FSDP(net(), grid.get_group("shard"), device_id=host)})
ask("fsdp1 optimizer", {"optimizer": job["optimizer"]})
hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": grid}
ask("hybrid", job := trained(FSDP(net(), device_id=host, use_orig_params=True, **hybrid)))
flip(job["model"][1].weight)
ask("hybrid drift", job)
zero = {"make": ZeroRedundancyOptimizer, "optimizer_class": torch.optim.Adam}
ask("zero", trained(DDP(net()), **zero))
ask("zero in pairs", job := trained(DDP(net()), process_group=grid.get_group("shard"), **zero))
flip(next(iter(job["optimizer"].optim.state.values()))["exp_avg"])
ask("zero drift", job)
"""
END = "dist.barrier()\ndist.destroy_process_group()\nprint(json.dumps(said))"
LAST = f"rank 3 ({socket.gethostname()})"


def job(code, size, folder, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("IDENTITY_CACHE_DIR", str(folder / "store"))
        ranks = [start(code + END, n, size, folder / "meeting", device) for n in range(size)]
    try:
        answers = [json.loads(finish(rank).splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    # A warning names the rank's own tensors. All else is the same on every rank.
    shared = [{k: v for k, v in said.items() if "warned" not in k} for said in answers]
    assert shared == [shared[0]] * size
    return answers[0]


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    return job(PRELUDE + ON_THE_CPU, 4, tmp_path_factory.mktemp("job"), "cpu")


def differences(message):
    return [line.strip() for line in message.splitlines() if line.startswith("  ")]


@pytest.mark.parametrize(
    "case",
    [
        *("same", "ignored", "wrapped", "no statistics", "fsdp2", "hsdp", "hsdp ignored"),
        *("partial", "submesh", "outside", "hybrid", "zero in pairs"),
    ],
)
def test_a_healthy_job_passes_in_silence(said, case):
    assert re.fullmatch("[0-9a-f]{64}", said[case]), said[case]
    assert said[f"{case}: warned"] == []


@pytest.mark.parametrize(
    ("case", "starts"),
    [
        ("weight", ["model.1.weight float32[2, 5] "]),
        ("state_dict", ["saved[0]['1.weight'] float32[2, 5] "]),
        ("state", ["optimizer exp_avg of model.1.weight float32[2, 5] "]),
        ("state alone", ["optimizer exp_avg of parameter 2 (group 0) "]),
        ("lr", ["optimizer lr (group 0) float32[] 1.5, 3 others: float32[] 0.5"]),
        ("replicated", ["x float32[2, 2] "]),
        ("placement", ["x float32[2, 8] as Shard(dim=1) x 4, 3 others: float32[8, 2] as Shard"]),
        ("submesh drift", ["x (shard 1 of 2) "]),
        ("hybrid drift", ["model.1.weight (shard 1 of 2) "]),
        ("zero drift", ["optimizer exp_avg of model.1.weight (shard 1 of 2) "]),
        (
            "hsdp drift",
            ["model.0.weight (shard 1 of 2) ", "optimizer exp_avg of model.0.bias (shard 1 of 2) "],
        ),
    ],
)
def test_the_odd_rank_and_the_tensor_are_named_and_nothing_else(said, case, starts):
    for line, expected in zip(differences(said[case]), starts, strict=True):
        assert line.startswith(f"{LAST}: value {expected}")


def test_ranks_that_agree_send_no_list_of_tensors(said):
    assert said["same: sent"] == said["fsdp2: sent"] == [32]
    assert len(said["hsdp: sent"]) == 3 < len(said["hsdp drift: sent"])


def test_batchnorms_statistics_are_compared_and_the_error_says_how_not_to(said):
    assert all(".running_" in line for line in differences(said["statistics"]))
    assert said["statistics"].endswith('ignore=["value *.running_*"].')


def test_many_differences_are_cut_short_in_the_models_order_and_hide_no_rank(said):
    *first, rest = differences(said["many"])
    assert [line.split()[4] for line in first] == [f"model.{n}" for n in range(20)]
    assert rest == f"and 281 more: 280 on {LAST}, 1 on rank 1 ({socket.gethostname()})"


def test_a_tensor_without_elements_is_named_on_every_rank(said):
    assert "value model.weight is not initialised yet" in said["lazy"]
    assert said["meta"].startswith("InputError: ")
    assert f"{LAST}: value model.weight is on the meta device" in said["meta"]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("fsdp1", "FSDP gives no other rank the same shard"),
        ("fsdp1 in pairs", "FSDP gives no other rank the same shard"),
        ("fsdp1 optimizer", "the FSDP module that owns them is not among the values"),
        ("zero", "ZeroRedundancyOptimizer gives no other rank the same shard"),
    ],
)
def test_what_cannot_be_compared_is_a_warning(said, case, reason):
    assert len(said[case]) == 64, said[case]
    (warning,) = said[f"{case}: warned"]
    assert warning.endswith(reason)


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_find_one_bit(tmp_path):
    more = 'ask("places", {"x": torch.arange(999, device="cpu" if odd else device)})\n'
    said = job(PRELUDE + more, 2, tmp_path, "cuda")
    assert len(said["same"]) == len(said["ignored"]) == len(said["places"]) == 64, said
    last = f"rank 1 ({socket.gethostname()})"
    (weight,), (state,) = differences(said["weight"]), differences(said["state"])
    assert weight.startswith(f"{last}: value model.1.weight ")
    assert state.startswith(f"{last}: value optimizer exp_avg of model.1.weight ")


def facts(values, is_wanted=lambda name: True):
    return dict(of_values(values, [0, 1], is_wanted))


def test_plain_values_keep_their_released_digest():
    @record("test.tuning")
    class Tuning:
        tile: int
        sample: object = incidental()

    values = {"a": [1, (2.5, {"b": None})], "t": {(1, 2): b"x"}, "e": {}, "l": []}
    values["r"] = [Tuning(3, torch.ones(1))]
    assert Rank(facts(values), None, "").shared_digest == (
        "76c426e75ef9fb946e0d561fb1ee2362a4f42f95121dfdda3938a24b4bc09092"
    )


def test_wrappers_do_not_change_names_and_a_tied_weight_has_one():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    second.weight = first.weight
    plain = facts({"m": torch.nn.Sequential(first, second)})
    inner = torch.nn.Sequential(checkpoint_wrapper(first), torch.compile(second, backend="eager"))
    assert facts({"m": torch.compile(inner, backend="eager")}) == plain
    assert list(plain) == ["value m.0.weight", "value m.0.bias", "value m.1.bias"]


def test_all_tensors_are_read_at_once_and_ignored_ones_not_at_all(monkeypatch):
    from identity.audit.ranks import tensors

    calls, of_all = [], tensors.of_all
    monkeypatch.setattr(tensors, "of_all", lambda found: calls.append(len(found)) or of_all(found))
    values = {"m": torch.nn.Linear(2, 2), "x": [torch.ones(1)], "y": torch.ones(1, device="meta")}
    facts(values, lambda name: name != "value y")
    assert calls == [3]


def test_a_tensor_whose_memory_was_freed_is_named():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(InputError, match=r"value x\[1\]: .* has no fingerprint"):
        facts({"x": [torch.ones(4), freed]})


def test_an_optimizer_may_keep_lists_and_things_that_have_no_digest():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([{"params": [weight], "rule": lambda: 0, "kind": torch.bfloat16}])
    optimizer.state[weight]["history"] = [torch.ones(2), None]
    with pytest.warns(IdentityWarning, match=r"cannot compare value o rule \(group 0\)"):
        found = facts({"o": optimizer})
    assert found["value o kind (group 0)"].shown == "torch.bfloat16"
    assert found["value o history of parameter 0 (group 0)[0]"].shown.startswith("float32[2] ")
