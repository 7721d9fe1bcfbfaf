"""A record can gain a field, and what was stored before still opens with the same digest."""

import os
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from identity import audit, policies
from identity.audit.checks import enforcement
from identity.audit.ranks import facts
from identity.libraries import Binary
from identity.policies import declared
from identity.policies.rules import Rules
from identity.records import added, diff, digest, from_json, incidental, or_unknown, record, to_json
from tests.support import REPO


@record("test.tuning")
class Before:
    tile: int
    revision: int = 1


@record("test.tuning")
class After:
    tile: int
    stages: int | float | bool = added(default=0)
    revision: int = 1
    table: dict[str, int] = added(default=attrs.Factory(dict))
    library: Binary = added(default=Binary("blas", "aa"))
    note: str = added(default="", role=incidental)


def test_at_its_default_an_added_field_changes_neither_digest_nor_json():
    assert digest(After(32)) == digest(Before(32))
    assert to_json(After(32)) == to_json(Before(32))
    assert from_json(After, to_json(Before(32))) == After(32)


def test_any_other_value_is_digested_saved_and_compared():
    records = [After(32, stages) for stages in (0, 1, False, 0.0, -0.0)]
    records += [After(32, table={"a": 0}), After(32, library=Binary("blas", "bb"))]
    assert len(set(map(digest, records))) == len(records)
    for each in records:
        assert digest(from_json(After, to_json(each))) == digest(each)
    assert list(map(str, diff(After(32), After(32, 2)))) == ["stages: 0 -> 2"]


@pytest.mark.parametrize("change", [{"note": "x"}, {"library": Binary("blas", "aa", path="/a")}])
def test_what_is_incidental_in_an_added_field_is_saved_but_not_digested(change):
    changed = After(32, **change)
    assert digest(changed) == digest(Before(32))
    assert from_json(After, to_json(changed)) == changed


def test_an_old_file_never_vouches_for_an_added_field_that_can_be_unknown():
    @record("test.build")
    class Build:
        linker: str | None = added(default=None, role=or_unknown)

    assert [each.unknown for each in diff(from_json(Build, {}), Build("aa"))] == [True]


def test_a_policy_that_gained_a_field_is_the_same_to_reports_ranks_and_rules(monkeypatch):
    monkeypatch.setattr(declared, "_declared", {})
    seen = []
    for policy in Before(32), After(32):
        policies.declare("gemm", policy)
        seen.append((audit.report(), dict(facts.of_this_process(False, None))))
    (before, facts_before), (after, facts_after) = seen
    assert (after.digest, facts_after) == (before.digest, facts_before)
    assert audit.compare(before, after) == ()
    policies.declare("gemm", After(32, stages=2))
    assert list(map(str, audit.compare(after, audit.report()))) == ["policy gemm stages: 0 -> 2"]
    for wanted, broken in (0, False), (2, True):
        findings = enforcement.enforce(after, Rules(policies={"gemm.stages": wanted})).findings
        assert any(finding.code == "rule-broken" for finding in findings) == broken


LATER_RELEASE = """
import identity.records as records
plain = records.record
def record(domain):
    def declare(cls):
        if domain != "identity.stored-artifact":  # whose fields are copied from an Artifact
            cls.__annotations__["later"], cls.later = int, {field}
        return plain(domain)(cls)
    return declare
records.record = record
"""


@pytest.mark.parametrize(("field", "status"), [("records.added(default=0)", 0), ("0", 1)])
def test_every_sample_opens_after_every_record_has_gained_a_field(field, status, workdir):
    Path("later_release.py").write_text(LATER_RELEASE.format(field=field))
    # `python -m pytest` puts the working directory on the path, and -p imports from it first.
    tests = ["-x", "-p", "later_release", "-p", "no:cacheprovider", "tests/release/test_samples.py"]
    tests[-1] = str(REPO / tests[-1])
    environment = {name: os.environ[name] for name in os.environ if "PYTEST" not in name}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *tests], capture_output=True, text=True, env=environment
    )
    assert result.returncode == status, result.stdout
