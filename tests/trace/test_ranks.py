"""Two jobs of real gloo ranks, of which one rank goes astray."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.trace.support import identity

RANKS = 2
SCRIPT = """
import os, sys, torch, torch.distributed as dist
from torch import nn
rank, folder = int(os.environ["RANK"]), sys.argv[1]
dist.init_process_group("gloo", f"file://{os.getcwd()}/{folder}/store", rank=rank, world_size=2)
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
optimizer = torch.optim.SGD(model.parameters())
for step in range(5):
    target = torch.tensor([1.0 + (folder == "b" and (step, rank) == (3, 1))])
    optimizer.zero_grad()
    (model(torch.randn(2, 4)) - target).square().sum().backward()
    optimizer.step()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The target is no input of the model, so only a rank's own gradients tell it from the rest."""
    cwd = tmp_path_factory.mktemp("ranks")
    (cwd / "train.py").write_text(SCRIPT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORLD_SIZE", str(RANKS))
        for folder, option in ("a", "--trace-ops=3"), ("b", "--trace-ops=3"), ("steps", "--trace"):
            (cwd / folder).mkdir()
            (cwd / folder / "config.json").write_text("{}")
            command = [sys.executable, "-m", "identity", "run", option, "-o", f"{folder}/run.json"]
            ranks = []
            for rank in range(RANKS):
                patch.setenv("RANK", str(rank))
                ranks.append(subprocess.Popen([*command, "train.py", folder], cwd=cwd))
            assert [rank.wait(300) for rank in ranks] == [0] * RANKS
    return cwd


def test_the_rank_where_it_began_is_named_with_its_operation(jobs):
    done = identity("diff", "a", "b", cwd=jobs)
    assert done.returncode == 1
    assert "The runs part at step 3, on rank 1.\n  aten.sub, train.py:12\n" in done.stdout
    assert "It reaches rank 0 only later." in done.stdout


def test_the_steps_alone_name_the_rank(jobs):
    found = json.loads(identity("diff", "--json", "steps", "b", cwd=jobs).stdout)["divergence"]
    assert (found["step"], found["rank"]) == (3, 1)


def test_a_rank_that_only_received_it_does_not_blame_its_collective(jobs):
    done = identity("diff", "--json", "a/run.rank0.json", "b/run.rank0.json", cwd=jobs)
    found = json.loads(done.stdout)["divergence"]
    assert (found["operation"], found["cause"]) == ("c10d.allreduce_", None)


def test_equal_jobs_are_equal(jobs):
    done = identity("diff", "a", "steps", cwd=jobs)
    assert done.returncode == 0 and "On 2 ranks: All 5 steps agree." in done.stdout


def test_a_missing_rank_is_refused(jobs, tmp_path):
    shutil.copy(jobs / "a/run.rank0.json", tmp_path)
    done = identity("diff", "a", tmp_path, cwd=jobs)
    assert done.returncode == 2 and "no report to match a/run.rank1.json" in done.stderr
