"""The samples in fixtures/ open, keep their digests, and are written again as they were."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from identity import audit, signing
from identity.artifacts import ArtifactIdentity, Origin
from identity.cache import described, envelope, get_or_build
from identity.cache.artifact import from_entry, to_entry
from identity.cuda.cubins import identity_of
from identity.graph import LaunchSet
from identity.graph.launches import Child
from identity.policies import Candidate, rules
from identity.policies.ledger import file as ledger_file
from identity.policies.ledger import policy
from identity.records import digest, replace
from tests.audit.support import run, with_runtime
from tests.support import REPO, value

FIXTURES = REPO / "fixtures"
MACHINE = "9d129982ce253bc292aef282e1f5d79120ef5b2a70343a5657b4b1594edb3987"
REPORTS = {
    "fp32": "5e4022bede4b70b7aa7e1e63d4e44cd1a7ff968076d3d2d084f7c36205d2aa57",
    "tf32": "91db1eec4e7be2f10ab148bcb4a56c0760ce26e5e3b1cdeba2d2accb4bc22444",
    "outside": "20cd53674ca155f9cb5962f60485b0e7c483d928b5d5e19b9c3788b2609f2cf5",
    "machine": MACHINE,
}
STORED = "9b0d78fcceadb1d23edb7278da55444295d715ee1c41da3409a937b5bcbbdcc5"
SAMPLE = "9c9c60cf674f4c6a636d363dcd2833d35550dfaf7639483088ebb08a915fd47f"
KERNEL = "6c4794d6cad48d0d59f91cdb4bab163c1479a7fa7a30e72bb368fb611a3b5fbb"

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize("name", REPORTS)
def test_a_report(name):
    path = FIXTURES / f"reports-v1/{name}.json"
    assert audit.read(path).digest == REPORTS[name]
    audit.write(audit.read(path), "again.json")
    # The samples leave out the ledger, which then reads as its default.
    saved = {"ledger": None} | json.loads(path.read_text())
    assert json.loads(Path("again.json").read_text()) == saved


def test_a_report_of_version_2():
    report = audit.read(path := FIXTURES / "reports-v2/job.json")
    assert report.digest == "f64c554201f9d59fd2e459ee46558a2c5656e32965c16111dad3102db53ac325"
    audit.write(report, "again.json")
    assert Path("again.json").read_bytes() == path.read_bytes()


def test_a_report_with_choices():
    report = audit.read(path := FIXTURES / "reports-v2/choices.json")
    assert report.digest == "f3d6801d8b22722c08cedfd1a0eb7514e7fe514c6daa26a79b9b298e39cc8990"
    audit.write(report, "again.json")
    assert Path("again.json").read_bytes() == path.read_bytes()


def test_an_entry_with_described_inputs():
    key = FIXTURES / "keys-v1/rfc8032.key.pub"
    run("cache", "import", FIXTURES / "described-v2.bundle", "--trust", key, "--json")
    inputs = {"arch": "sm_90", "gather reads cfg.SCALE": "2.0"}
    outputs = described.get_or_build("gather", inputs, pytest.fail, pytest.fail)
    assert (
        outputs["gather.cubin"] == (FIXTURES / "cubins/triton-3.6-sm_90-alice.cubin").read_bytes()
    )


def test_a_signed_report():
    signed, key = FIXTURES / "reports-v1/signed.json", FIXTURES / "reports-v1/signer.pub"
    assert run("verify", signed, "--key", key, "--json")["verified"]
    assert audit.read(signed).digest == MACHINE


def test_a_launch_set():
    launches = LaunchSet.load(path := FIXTURES / "graphs/launch-set-v1.json")
    assert launches.digest == "72d8286884b236d9e14b4fd6cccb2f3d7447ed1dd6b9060adace76ce30625ee7"
    launches.save("again.json")
    assert Path("again.json").read_bytes() == path.read_bytes()


def test_a_ledger():
    ledger = ledger_file.read(path := FIXTURES / "ledger-v1.json")
    assert digest(ledger) == "53b7bbd87665f816252a421b37f73f343cec64fc9958e59b19f8e5215ff121b0"
    assert ledger_file.render(ledger) == path.read_bytes()


def test_rules():
    found = rules.read(os.path.relpath(shutil.copy(FIXTURES / "rules-v1.toml", ".")))
    assert digest(found) == "70cf517a4cccceb44ae5d82083365a6cfba0df012265d2f167c9d5d3fb995219"


def test_a_private_key_is_the_first_test_vector_of_rfc_8032():
    key = signing.private_key(FIXTURES / "keys-v1/rfc8032.key")
    public = signing.public_key(FIXTURES / "keys-v1/rfc8032.key.pub")
    assert key.public_key() == public
    assert public.public_bytes_raw().hex().startswith("d75a980182b10ab7d54bfed3c964073a")
    assert key.sign(b"").hex().startswith("e5564300c360ac729086e2cc806e828a84877f1eb8e5d974")
    assert signing.key_id(public) == hashlib.sha256(public.public_bytes_raw()).hexdigest()


@pytest.mark.parametrize("path", sorted((FIXTURES / "store-v1").iterdir()), ids=lambda p: p.suffix)
def test_a_store_entry(path):
    entry = envelope.unseal(path.read_bytes(), path.stem)
    assert envelope.seal(entry) == path.read_bytes()
    if path.suffix == ".artifact":
        artifact = from_entry(entry, Origin.DISK)
        assert (value(artifact), digest(artifact.inputs)) == (7, STORED)
        assert digest(from_entry(to_entry(artifact), Origin.DISK).inputs) == STORED
    else:
        assert entry.kind == path.suffix[1:]


def test_a_store_keeps_the_names_of_its_files(store_dir):
    """An index, a witness or the counters under another name would never be found again."""
    shutil.copytree(FIXTURES / "store-v1", store_dir)
    for path in (store_dir, *store_dir.iterdir()):
        path.chmod(0o700 if path.is_dir() else 0o600)
    assert [entry["key"] for entry in run("cache", "list", "--json")["entries"]] == [STORED]
    assert run("cache", "stats", "--json")["misses"] == 1
    Path("kernel.cu").write_text("")
    assert run("cache", "explain", "kernel.cu", "--arch", "sm_90", "--json")["nearest"] == STORED


def test_a_bundle():
    run("cache", "import", FIXTURES / "kernels-v1.bundle", "--trust", FIXTURES / "fleet.pub")
    assert {entry["key"] for entry in run("cache", "list", "--json")["entries"]} == {KERNEL, SAMPLE}
    artifact = get_or_build({"sample": 1}, pytest.fail)
    assert (artifact.origin, artifact.key, artifact.data) == ("disk", SAMPLE, b"sample")


def test_a_bundle_with_an_entry_of_version_2():
    signer = FIXTURES / "keys-v1/rfc8032.key.pub"
    run("cache", "import", FIXTURES / "outputs-v2.bundle", "--trust", signer)
    artifact = get_or_build({"sample": 2}, pytest.fail)
    assert artifact.outputs == {"k.o": b"object", "k.d": b"k.o: k.cu"}
    assert artifact.digest == "bdeb123b7fb60e00c045013497b2141583848291073a24329bc62ebd9214c877"
    run("cache", "export", "again.bundle", "--key", FIXTURES / "keys-v1/rfc8032.key")
    assert Path("again.bundle").read_bytes() == (FIXTURES / "outputs-v2.bundle").read_bytes()


def test_a_remote_entry(monkeypatch):
    monkeypatch.setenv("IDENTITY_REMOTE", f"file://{FIXTURES}/remote")
    monkeypatch.setenv("IDENTITY_TRUSTED_KEYS", str(FIXTURES / "fleet.pub"))
    artifact = get_or_build({"sample": 1}, pytest.fail)
    assert (artifact.origin, artifact.key, artifact.data) == ("remote", SAMPLE, b"sample")


def test_a_frameworks_cubin_is_still_known_by_the_digest_that_old_files_have(monkeypatch):
    now = identity_of((FIXTURES / "graphs/kernel.cubin").read_bytes())
    then = ArtifactIdentity(
        None, now.kind, "e914f58e8ef6478da344e970ede676f9bcd98372cb24e64f62bc7247eb37bfe9"
    )
    assert now.digest == "a60aea6e7b59a300a3eb07f04ae4c49269364f23613a4fa3b8dc3bb023625181"
    report = audit.read(FIXTURES / "reports-v1/fp32.json")
    (graph,) = report.runtime.live.graphs

    def with_code(code):
        launches = LaunchSet(
            (Child("child graph", (), (replace(graph.launches.kernels[0], code=code),)),)
        )
        live = replace(report.runtime.live, graphs=(replace(graph, launches=launches),))
        return launches, with_runtime(report, live=live)

    edited, other_bounds = replace(now, digest="00", former_digest="11"), replace(now, digest="00")
    for a, b, same in (
        (then, now, True),
        (now, then, True),
        (then, edited, False),
        (now, other_bounds, False),
    ):
        (launches, before), (other_launches, after) = with_code(a), with_code(b)
        assert (launches.diff(other_launches) == (), audit.compare(before, after) == ()) == (
            same,
            same,
        )

    passed = next(
        e for e in ledger_file.read(FIXTURES / "ledger-v1.json").entries if e.outcome == "pass"
    )
    entry = replace(passed, key=replace(passed.key, kernels=(("k", then.digest),)))
    ledger_file.update("ledger.json", lambda ledger: ledger.merged([entry]))
    monkeypatch.setattr(policy, "platform", lambda _: entry.key.platform)
    monkeypatch.setattr(policy.device, "current_ordinal", lambda: 0)
    verified = policy.Verified("ledger.json", [entry.key.claim])
    assert verified.refusal(Candidate("capture", "k", now)) is None
    assert "has no pass" in verified.refusal(Candidate("capture", "k", edited))
