import base64
import hashlib
import json
from pathlib import Path

import pytest

from identity import audit, signing
from identity.audit import provenance
from tests.audit.support import RECORDED, run
from tests.support import KERNEL, write

BUILD = ("k.cu", "--arch", "sm_90")
VERIFY = ("verify", "--key", "ci.pub", "signed.json")


@pytest.fixture(autouse=True)
def signed(workdir):
    write({"k.cu": '#include "tile.h"' + KERNEL, "tile.h": "#define V 1"})
    run("keygen", "ci")
    run("compile", *BUILD, "-o", "k.cubin")
    return run("audit", *BUILD, "--sign", "ci", "-o", "signed.json", "--json")


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_the_provenance_ties_the_binary_to_its_source_headers_and_compiler(signed):
    said = json.loads(base64.b64decode(signed["payload"]))
    assert said["_type"] == "https://in-toto.io/Statement/v1"
    assert said["predicateType"] == "https://slsa.dev/provenance/v1"
    assert said["subject"] == [
        {"name": "k.cu.sm_90.cubin", "digest": {"sha256": sha256("k.cubin")}}
    ]
    used = said["predicate"]["buildDefinition"]["resolvedDependencies"]
    [nvrtc] = audit.read("signed.json").compilers
    assert [(d["annotations"]["role"], d["digest"]["sha256"]) for d in used] == [
        ("source", sha256("k.cu")),
        ("header", sha256("tile.h")),
        *(("compiler", sha256(part.path)) for part in nvrtc.parts),
    ]


def test_only_a_binary_that_is_a_subject_verifies():
    assert "k.cubin is its subject k.cu.sm_90.cubin" in run(*VERIFY, "k.cubin")
    Path("other.cubin").write_bytes(Path("k.cubin").read_bytes() + b"\0")
    assert "not among its subjects" in run(*VERIFY, "k.cubin", "other.cubin", status=1)
    assert "not among its subjects" in run(*VERIFY, "k.cu", status=1)


def test_another_signer_or_a_changed_payload_fails(signed):
    run("keygen", "other")
    assert "not signed by" in run("verify", "--key", "other.pub", "signed.json", status=1)
    payload = base64.b64decode(signed["payload"]).replace(b"sm_90", b"sm_80")
    signed["payload"] = base64.b64encode(payload).decode()
    Path("signed.json").write_text(json.dumps(signed))
    assert not run(*VERIFY, "--json", status=1)["verified"]


@pytest.mark.parametrize(
    ("kind", "payload", "problem"),
    [("text/plain", None, "payload type"), (provenance.PAYLOAD_TYPE, b"[]", "not an in-toto v1")],
)
def test_something_else_that_the_key_signed_fails(signed, kind, payload, problem):
    payload = payload or base64.b64decode(signed["payload"])
    Path("signed.json").write_text(
        json.dumps(signing.seal(signing.private_key("ci"), kind, payload))
    )
    assert problem in run(*VERIFY, status=1)


def test_a_signed_report_is_still_a_report_with_or_without_artifacts():
    run("audit", *BUILD, "--against", "signed.json")
    run("audit", "--sign", "ci", "-o", "signed.json")
    run(*VERIFY)
    run("audit", "--against", "signed.json")


def test_mistakes_lose_nothing():
    key = Path("ci").read_bytes()
    assert "never overwritten" in run("keygen", "ci", status=2)
    assert "also an input" in run("audit", "--sign", "ci", "-o", "ci", status=2)
    assert "needs -o or --json" in run("audit", "--sign", "ci", status=2)
    assert "not a DSSE envelope" in run(
        "verify", "--key", "ci.pub", RECORDED / "fp32.json", status=2
    )
    assert Path("ci").read_bytes() == key


@pytest.mark.parametrize("command", [("audit", "--json", "--sign"), (*VERIFY, "--key")])
def test_a_key_that_is_given_as_text_is_not_printed(command):
    pem = Path("ci").read_text()
    for text in (pem, pem.split("\n")[1], base64.b64encode(pem.encode()).decode()):
        assert run(*command, text, status=2).startswith("Error: a key was given as text")


def test_the_stored_sample_verifies():
    run("verify", "--key", RECORDED / "signer.pub", RECORDED / "signed.json")
    assert (
        audit.read(RECORDED / "signed.json").digest == audit.read(RECORDED / "machine.json").digest
    )


def test_securesystemslib_verifies_our_envelope_and_we_verify_theirs(signed):
    dsse = pytest.importorskip("securesystemslib.dsse")
    from securesystemslib.signer import CryptoSigner, SSlibKey

    public = signing.public_key("ci.pub")
    key = SSlibKey.from_crypto(public, keyid=signing.key_id(public))
    ours = dsse.Envelope.from_dict(signed)
    assert ours.verify([key], 1) == {key.keyid: key}

    theirs = dsse.Envelope(ours.payload, ours.payload_type, {})
    theirs.sign(CryptoSigner(signing.private_key("ci")))
    Path("signed.json").write_text(json.dumps(theirs.to_dict()))
    assert run(*VERIFY, "k.cubin", "--json")["verified"]
