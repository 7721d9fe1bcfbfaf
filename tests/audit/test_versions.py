"""Reports of both versions, side by side. Each was recorded on a GPU."""

import json
import random
from pathlib import Path

import pytest

from identity import InputError, audit
from identity.audit import document
from identity.audit.comparison.scope import NOT_RECORDED, as_version_1
from identity.audit.model import Graph
from identity.graph import LaunchSet
from identity.records import replace
from tests.audit.support import recorded, run, with_runtime
from tests.support import REPO

pytestmark = pytest.mark.usefixtures("workdir")

JOB = REPO / "fixtures/reports-v2/job.json"


def with_live(report, **changes):
    return with_runtime(report, live=replace(report.runtime.live, **changes))


def with_graphs(*launch_sets):
    return with_live(audit.read(JOB), graphs=tuple(Graph(s, "job.py:1") for s in launch_sets))


def test_what_version_1_could_not_hold_is_not_recorded_and_no_drift():
    new = with_live(audit.read(JOB), stale=())
    audit.write(new, "new.json")
    audit.write(as_version_1(new), "old.json")
    changes = audit.compare(audit.read("old.json"), new)
    assert {(c.before, c.matters) for c in changes} == {(NOT_RECORDED, False)}
    assert {c.area for c in changes} >= {"code", "kernel", "compiler", "worker", "host"}
    verdict = " ".join(run("diff", "old.json", "new.json").split())
    assert "workers" in verdict.partition("These were not compared")[2]


def test_what_both_versions_hold_is_still_compared():
    changes = audit.compare(recorded("tf32"), audit.read(JOB))
    assert "policy torch matmul_precision: tf32 -> ieee" in [str(c) for c in changes if c.matters]


def test_a_report_of_version_1_stays_in_that_version():
    audit.write(recorded("fp32"), "again.json")
    assert json.loads(Path("again.json").read_text())["version"] == 1


def test_graphs_come_back_as_they_were_and_what_repeats_is_stored_once():
    samples = [recorded(name).runtime.live.graphs[0].launches for name in ("fp32", "tf32")]
    samples.append(LaunchSet.load(REPO / "fixtures/graphs/launch-set-v1.json"))
    once, often = with_graphs(*samples), with_graphs(*samples * 20)
    audit.write(often, "often.json")
    assert audit.read("often.json") == often
    assert document.to_document(often)["parts"] == document.to_document(once)["parts"]


def test_arguments_that_python_calls_equal_stay_apart():
    launch = next(
        k for k in recorded("fp32").runtime.live.graphs[0].launches.kernels if k.arguments
    )
    digests = set()
    for value in (0, 0.0, -0.0):
        arguments = (replace(launch.arguments[0], value=value),)
        report = with_graphs(LaunchSet((replace(launch, after=(), arguments=arguments),)))
        audit.write(report, "job.json")
        [again] = audit.read("job.json").runtime.live.graphs[0].launches.kernels
        assert repr(again.arguments[0].value) == repr(value)
        digests.add(report.digest)
    assert len(digests) == 3


def test_damage_to_the_parts_or_to_a_graph_is_refused():
    chance = random.Random(2)
    wrong = None, 7, "", "x", "9999", "0 0 0", "1", [], [1], {}, {"after": "x"}
    for _ in range(200):
        damaged = json.loads(JOB.read_text())
        [graph] = damaged["runtime"]["live"]["graphs"]
        owner = chance.choice([damaged, graph, damaged["parts"], graph["launches"]])
        is_list = isinstance(owner, list)
        keys = range(len(owner)) if is_list else {"parts", "launches"} & owner.keys()
        owner[chance.choice(sorted(keys))] = chance.choice(wrong)
        with pytest.raises(InputError, match=r"job\.json is damaged"):
            document.from_document(damaged, "job.json")
