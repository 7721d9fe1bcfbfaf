"""`audit`, `cache list` and `cache explain`, with a remote in a folder and on a real S3 server."""

import contextlib
import os
import shutil
import sys
import warnings
from pathlib import Path

import pytest

import identity
from identity import CacheMissError, IdentityWarning, UncacheableError, audit
from identity.audit.checks.enforcement import CODES
from identity.audit.checks.remote import check
from identity.audit.collect.remote import health
from identity.cache import get_or_build
from identity.cache.shared import inventory, transport
from identity.records import to_json
from tests.audit.support import run
from tests.cache.fleet import Fleet, files_in, server
from tests.support import KERNEL, REPO, forget, write

BUILD = ("k.cu", "--arch", "sm_90", "--kind", "ptx")
PORT = os.environ.get("TEST_S3_PORT")


@pytest.fixture
def fleet(workdir, monkeypatch):
    # Asking nvcc and tileiras who they are would be most of each audit's time.
    monkeypatch.setattr("identity.audit.collect.sources.others", lambda *_: ((), []))
    monkeypatch.setenv("IDENTITY_REMOTE", str(workdir / "shared"))
    write({"k.cu": '#include "v.h"' + KERNEL, "v.h": "#define V 1"})
    fleet = Fleet(workdir, monkeypatch)
    fleet.new_machine(signs="ci")
    return fleet


def push(*numbers):
    for number in numbers:
        get_or_build({"n": number}, lambda: b"code", name=f"kernel-{number}")


def compiled():
    return identity.compile(Path("k.cu"), arch="sm_90", kind="ptx")


def examined(status=0):
    """The remote's part of an audit, and the messages of its findings by code."""
    findings = list(check(remote := health()))
    assert all(finding.remedy and finding.code in CODES for finding in findings)
    assert any(finding.severity == "error" for finding in findings) == status
    return to_json(remote), {finding.code: finding.message for finding in findings}


def state_of(*folders):
    files = (path for folder in folders for path in files_in(folder))
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def test_a_healthy_remote_has_no_finding_and_the_trial_write_leaves_nothing(fleet):
    push(1, 2)
    before = state_of("shared")
    remote, findings = examined()
    assert (remote["listed"], remote["trusted"], remote["more"], findings) == (2, 2, False, {})
    assert state_of("shared") == before
    text = run("audit")
    assert "readable, writable" in text
    assert "2: 2 trusted, 0 untrusted, 0 damaged" in text


def test_a_signer_who_may_not_delete_leaves_one_object_that_no_client_meets(fleet, monkeypatch):
    def refuse(*_):
        raise transport.Unreachable("AccessDenied")

    compiled()
    monkeypatch.setattr(transport.Transport, "remove", refuse)
    assert [examined()[1], examined()[1]] == [{}, {}]
    assert (len(files_in("shared")), examined()[0]["listed"]) == (2, 1)
    fleet.new_machine()
    assert compiled().origin == "remote"


def test_a_missing_folder_is_an_error_for_a_reader_and_no_audit_creates_it(fleet, monkeypatch):
    assert "a push will create it" in examined()[1]["remote-empty"]
    fleet.new_machine()
    assert "No such file" in examined(1)[1]["remote-unreadable"]
    Path("shared").mkdir()
    assert "holds no entry" in examined()[1]["remote-empty"]
    fleet.new_machine(signs="ci")
    remote, findings = examined()
    assert findings == {}
    write({f"shared/v1/write-test.{remote['signer']}/in-the-way": ""})
    assert list(examined(1)[1]) == ["remote-unwritable"]


@pytest.mark.parametrize(
    ("name", "value", "code", "words"),
    [
        ("IDENTITY_REMOTE", "s3://id:hunter2@bucket/x", "remote-misconfigured", "should be s3://"),
        ("IDENTITY_REMOTE_TIMEOUT", "soon", "remote-misconfigured", "a number of seconds"),
        ("IDENTITY_TRUSTED_KEYS", "", "remote-bad-keys", "no key is trusted"),
        ("IDENTITY_TRUSTED_KEYS", "gone.pub", "remote-bad-keys", "gone.pub cannot be read"),
        ("IDENTITY_SIGNING_KEY", "-----BEGIN hunter2", "remote-bad-keys", "given as text"),
    ],
)
def test_a_setting_that_will_not_do_is_named(fleet, monkeypatch, name, value, code, words):
    push(1)
    fleet.new_machine()
    monkeypatch.setenv(name, value)
    remote, findings = examined(1)
    assert list(findings) == [code]
    listing = run("cache", "list")
    assert words in findings[code]
    assert words in listing
    assert "hunter2" not in f"{remote} {findings} {listing}"


def test_a_missing_client_is_named(fleet, monkeypatch):
    monkeypatch.setitem(sys.modules, "identity.cache.shared.transport.s3", None)
    with server(lambda connection: connection.close()) as port:
        fleet.use_s3(port)
        assert "kernel-identity[s3]" in examined(1)[1]["remote-misconfigured"]


def test_entries_that_will_not_be_served_are_counted_and_listed(fleet):
    fleet.new_machine(signs="stranger")
    push(1)
    (theirs,) = files_in("shared")
    fleet.new_machine()
    assert theirs.suffix[1:] in examined(1)[1]["remote-untrusted"]

    fleet.new_machine(signs="ci")
    push(2)
    (broken,) = set(files_in("shared")) - {theirs}
    broken.write_bytes(broken.read_bytes()[:-1])
    push(3)
    write({"shared/notes.txt": "not an entry"})
    remote, findings = examined()
    assert (remote["listed"], remote["trusted"], len(remote["damaged"])) == (3, 1, 1)
    assert f"{broken.name}: it is cut short" in findings["remote-damaged"]
    assert findings["remote-untrusted"].startswith("1 of the 3 entries")

    listing = run("cache", "list", "--json")
    assert [entry["name"] for entry in listing["entries"]].count("kernel-3") == 1
    assert {(entry["state"], entry["name"]) for entry in listing["remote"]["entries"]} == {
        ("untrusted", None),
        ("damaged", None),
        ("trusted", "kernel-3"),
    }
    assert "damaged: it is cut short" in run("cache", "list")


def test_the_work_is_bounded_and_the_answer_says_so(fleet, monkeypatch):
    push(*range(5))
    write({f"shared/checkpoints/{number}": "" for number in range(9)})
    found = inventory.take(most_listed=4, most_read=3)
    assert ([e.state for e in found.entries], found.more) == (["trusted"] * 3 + ["unread"], True)
    assert "holds more than is listed" in run("cache", "list", "--limit", "4")
    assert "remote" not in run("cache", "list", "--limit", "0", "--json")
    monkeypatch.setattr(inventory, "MAX_BYTES", found.entries[0].bytes + 1)
    assert "3 not read" in run("cache", "list")


def test_the_remotes_state_is_no_drift_and_a_saved_report_asks_no_remote(fleet, monkeypatch):
    push(1)
    run("audit", "-o", "good.json")
    fleet.new_machine()
    shutil.rmtree("shared")
    text = run("audit", "--against", "good.json", "-o", "down.json", status=1)
    assert "No drift from good.json" in text
    assert audit.compare(audit.read("good.json"), audit.read("down.json")) == ()
    assert audit.read("good.json").digest == audit.read("down.json").digest
    monkeypatch.setattr(transport.Transport, "__init__", pytest.fail)
    assert "1 trusted" in run("audit", "--from", "good.json")
    assert "remote" not in run("audit", "--pid", os.getpid(), "--json")
    monkeypatch.setenv("IDENTITY_NO_CACHE", "1")
    assert list(examined()[1]) == ["remote-unused"]


def test_a_jobs_report_has_the_faults_that_it_met_without_asking_again(fleet, monkeypatch):
    fleet.new_machine()
    with pytest.warns(IdentityWarning, match="cannot be read"):
        push(1, 2)
    monkeypatch.setattr(transport.Transport, "list_all", pytest.fail)
    report = audit.report()
    (finding,) = (f for f in report.findings if f.code.startswith("remote-"))
    assert (finding.code, finding.severity, report.remote) == ("remote-unreadable", "warning", None)


def test_the_sample_of_a_report_with_a_remote_opens():
    remote = audit.read(REPO / "fixtures/reports-v2/remote.json").remote
    assert (remote.listed, remote.trusted, sum(remote.untrusted.values())) == (3, 1, 1)


def explained():
    """What `explain` says, once it is shown to change nothing and to agree with a compile."""
    before = state_of("shared", os.environ["IDENTITY_CACHE_DIR"])
    answer, text = run("cache", "explain", *BUILD, "--json"), run("cache", "explain", *BUILD)
    assert state_of("shared", os.environ["IDENTITY_CACHE_DIR"]) == before
    forget()
    try:
        with warnings.catch_warnings(action="ignore", category=IdentityWarning):
            artifact = compiled()
    except (CacheMissError, UncacheableError) as error:
        assert answer["outcome"] == "error"
        if isinstance(error, CacheMissError):
            told = [reason for reason in answer["reasons"] if "another build" not in reason]
            assert str(error).endswith(f"{answer['setting']} is set: {'; '.join(told)}")
    else:
        assert answer["outcome"] == ("hit" if answer["hit"] else "compile")
        assert artifact.origin == (answer["origin"] or "compiled")
    return text


def test_explain_and_the_error_say_what_the_remote_has(fleet, monkeypatch):
    compiled()
    monkeypatch.setenv("IDENTITY_FAIL_ON_MISS", "1")
    fleet.new_machine()
    assert explained().endswith(" on the remote.\n")
    assert "remote" not in explained()

    fleet.new_machine(trusts=("other",))
    assert "which is not trusted" in explained()
    fleet.new_machine(trusts=())
    assert "no key is trusted" in explained()
    fleet.new_machine()
    write({"v.h": "#define V 2"})
    assert "the remote has it, but built from other inputs: v.h changed" in explained()
    (entry,) = files_in("shared")
    write({"k.cu": "#define V 3" + KERNEL})
    assert "the remote has another build of k.cu: k.cu changed" in explained()
    write({"k.cu": '#include "v.h"' + KERNEL, entry: "junk"})
    assert "it is not a remote entry" in explained()
    shutil.rmtree("shared")
    # The second compile does not ask the remote again, and still has the reason.
    assert all("cannot be read (No such file" in explained() for _ in range(2))


def test_explain_follows_the_settings(fleet, monkeypatch):
    compiled()
    with monkeypatch.context() as patch:
        patch.setenv("IDENTITY_NO_COMPILER", "1")
        assert "the remote is not asked" in explained()
        run("cache", "export", "k.bundle"), run("cache", "import", "k.bundle")
        assert "k.cu hits" in explained()
        patch.setenv("IDENTITY_NO_CACHE", "1")
        assert "turned off" in explained()
        patch.delenv("IDENTITY_NO_COMPILER")
        patch.setenv("IDENTITY_FAIL_ON_MISS", "1")
        assert "IDENTITY_NO_CACHE is set" in explained()
    write({"v.h": "#define V __TIME__[0]"})
    assert "would fail" not in explained()
    monkeypatch.setenv("IDENTITY_STRICT", "1")
    assert "would fail, because IDENTITY_STRICT is set" in explained()


def test_a_refused_store_still_lets_the_remote_serve(fleet):
    compiled()
    fleet.new_machine()
    Path(os.environ["IDENTITY_CACHE_DIR"]).mkdir()
    Path(os.environ["IDENTITY_CACHE_DIR"]).chmod(0o777)
    assert "on the remote" in explained()


@pytest.mark.parametrize("setting", ["IDENTITY_FAIL_ON_MISS", "IDENTITY_NO_COMPILER"])
def test_a_missing_kernel_is_a_finding_and_the_others_are_audited(fleet, monkeypatch, setting):
    compiled()
    run("cache", "export", "k.bundle"), run("cache", "import", "k.bundle")
    write({"new.cu": "#define V 2" + KERNEL})
    monkeypatch.setenv(setting, "1")
    outputs = "-o", "report.json", "--html", "report.html", "--sign", fleet.key()
    run("audit", "new.cu", *BUILD, *outputs, status=1)
    report = audit.read("report.json")
    assert [(s.name, bool(s.artifact)) for s in report.sources] == [("k.cu", 1), ("new.cu", 0)]
    (error,) = (finding for finding in report.findings if finding.severity == "error")
    assert (error.code, error.file, setting in error.message) == ("kernel-missing", "new.cu", True)
    assert "kernel-missing" in Path("report.html").read_text()
    assert "kernel-missing" in run("audit", "new.cu", *BUILD[1:], "--rebuild", status=1)


def test_with_no_compiler_a_rebuild_is_refused_and_a_fatbin_can_be_missing(fleet, monkeypatch):
    compiled()
    run("cache", "export", "k.bundle"), run("cache", "import", "k.bundle")
    monkeypatch.setenv("IDENTITY_NO_COMPILER", "1")
    assert "cannot be built again" in run("audit", *BUILD, "--rebuild", status=1)
    fatbin = "k.cu", "--compiler", "nvcc", "--kind", "fatbin", "--arch", "sm_80,sm_90"
    assert "for sm_80,sm_90, k.cu is not cached" in run("audit", *fatbin, status=1)


def test_a_remote_that_cannot_be_listed_leaves_the_local_listing(fleet, monkeypatch):
    push(1)
    shutil.rmtree("shared")
    monkeypatch.delenv("IDENTITY_SIGNING_KEY")
    listing, text = run("cache", "list", "--json"), run("cache", "list")
    assert [entry["name"] for entry in listing["entries"]] == ["kernel-1"]
    assert "No such file" in listing["remote"]["problem"]
    assert text.index("kernel-1") < text.index("cannot be listed: No such file")


@pytest.mark.skipif(not PORT, reason="needs the S3 server of .ci/with-s3")
def test_on_s3(fleet, monkeypatch):
    import s3fs

    fleet.use_s3(PORT)
    s3 = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    with contextlib.suppress(OSError):  # Another test has made it.
        s3.mkdir("kernels")
    s3.pipe_file("kernels/ready", b"1")  # A new server takes seconds over its first object.
    compiled()
    remote, findings = examined()
    assert (remote["trusted"], findings, len(s3.find(remote["url"]))) == (1, {}, 1)

    fleet.use_s3(PORT, user="reader")
    assert list(examined(1)[1]) == ["remote-unwritable"]
    fleet.new_machine()
    assert "on the remote" in run("cache", "explain", *BUILD)
    assert [e["name"] for e in run("cache", "list", "--json")["remote"]["entries"]] == ["k.cu"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    text = run("audit", status=1)
    assert "error [remote-unreadable]" in text
    assert "SignatureDoesNotMatch" in text
    assert "hunter2" not in text
    fleet.use_s3(PORT, bucket="kernles")
    assert "NoSuchBucket" in examined(1)[1]["remote-unreadable"]
