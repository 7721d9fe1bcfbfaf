"""The audit shows the ledger, and a rule can require a pass."""

import pytest

import identity
import identity.cuda.device
from identity.policies.ledger import file as ledger_file
from tests.audit.support import codes, run
from tests.policies.ledger.test_ledger import add, entry
from tests.support import write

SOURCE = "__global__ void k(float* x) { x[threadIdx.x] *= 2; }"
AUDIT = "audit", "k.cu", "--arch", "sm_80"  # on an sm_80 machine, passes must be its own


@pytest.fixture
def artifact(workdir):
    write({"k.cu": SOURCE, "pyproject.toml": '[tool.identity]\nverified = ["within-bound"]'})
    if any(gpu.arch == "sm_80" for gpu in identity.cuda.device.devices()):
        pytest.skip("needs a machine on which sm_80 is another architecture")
    return identity.compile(workdir / "k.cu", arch="sm_80").digest


def test_the_rule_holds_only_while_these_very_bytes_have_a_pass(artifact):
    before = run(*AUDIT, "--json", status=1)
    assert (codes(before), before["ledger"]) == (["rule-broken"], None)
    add(ledger_file.NAME, entry(artifact=artifact))
    after = run(*AUDIT, "--json")
    assert (after["identity"], len(after["ledger"]["entries"])) == (before["identity"], 1)
    assert "1 pass" in run(*AUDIT, "-o", "report.json")
    run("audit", "--from", "report.json")
    write({"k.cu": SOURCE.replace("2", "3")})
    assert "k.cu for sm_80 is not verified" in run(*AUDIT, status=1)


def test_a_damaged_ledger_is_a_finding_and_vouches_for_nothing(artifact):
    write({ledger_file.NAME: "{"})
    assert codes(run(*AUDIT, "--json", status=1)) == ["rule-broken", "ledger-unreadable"]


def test_an_audit_without_code_cannot_check_the_rule(artifact):
    assert "rule-unchecked" in codes(run("audit", "--json"))


def test_a_misspelt_claim_is_refused(workdir):
    write({"rules.toml": 'verified = ["stable"]'})
    assert "one of bit-stable" in run("audit", "--rules", "rules.toml", status=2)


@pytest.mark.gpu
def test_a_pass_of_the_harness_satisfies_the_rule_and_one_of_another_gpu_does_not(workdir):
    write({"k.cu": SOURCE, "pyproject.toml": '[tool.identity]\nverified = ["within-bound"]'})
    artifact = identity.compile(workdir / "k.cu")
    add(ledger_file.NAME, entry(artifact=artifact.digest))
    assert "has no pass of within-bound on" in run("audit", "k.cu", status=1)
    identity.verify.check(
        artifact.load()["k"],
        lambda probe: probe.inout(probe.normal(32)),
        reference=lambda x: 2 * x,
        grid=1,
        block=32,
        ledger=ledger_file.NAME,
    ).require()
    run("audit", "k.cu")
