import json
import os

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from identity.cli import main
from identity.errors import InputError
from identity.policies import Candidate, Verified
from identity.policies.ledger import file as ledger_file
from identity.policies.ledger.entries import (
    CPU,
    PROTOCOL,
    Bound,
    Claim,
    Entry,
    Key,
    Ledger,
    Outcome,
    Platform,
)
from identity.records import replace
from identity.records.declaration import roles
from tests.support import REPO

SAMPLE = REPO / "fixtures/ledger-v1.json"
HERE = Platform("GPU", "580.1", "c0da")
BOUND = Bound(0.1, 0.0, "ref")
WHAT = "k", "float32", Claim.WITHIN_BOUND, "c0de", (("k", "abc"),), {"grid": (1,)}
KEY = Key(*WHAT, "p", BOUND, HERE, PROTOCOL)


def entry(outcome="pass", artifact="abc", output="out", **changes):
    key = replace(KEY, kernels=((changes.get("name", "k"), artifact),), **changes)
    return Entry(key, Outcome(outcome), "evidence", "2026-01-01", output)


def add(path, *entries):
    ledger_file.update(path, lambda ledger: ledger.merged(entries))


def test_the_sample_of_version_1_opens_and_is_written_back_as_it_was():
    ledger = ledger_file.read(SAMPLE)
    assert ledger_file.render(ledger.merged([])) == SAMPLE.read_bytes()
    assert {e.outcome for e in ledger.entries} == set(Outcome)


def test_any_change_in_the_key_makes_a_claim_due():
    changes = {
        "name": ["other"],
        "dtype": ["float16"],
        "claim": [Claim.BIT_STABLE],
        "code": ["edited"],
        "kernels": [(), (("k", "edited"),)],
        "launch": [{"grid": (2,)}],
        "probes": ["other"],
        "bound": [None, *(replace(BOUND, **{name: 9}) for name in roles(Bound))],
        "platform": [replace(HERE, **{name: "other"}) for name in roles(Platform)],
        "protocol": [PROTOCOL + 1],
    }
    assert list(changes) == list(roles(Key))
    ledger = ledger_file.parse(ledger_file.render(Ledger((entry(),))))
    assert ledger.earlier_pass(KEY, "out") == entry()
    assert ledger.earlier_pass(KEY, "another output") is None
    for name, values in changes.items():
        for value in values:
            assert ledger.earlier_pass(replace(KEY, **{name: value}), "out") is None


@pytest.mark.parametrize(
    "earlier",
    [
        entry(code=None),
        entry(output=None),
        entry(platform=replace(HERE, libcuda=None)),
        entry("fail"),
        entry("no-reference"),
    ],
)
def test_only_a_pass_of_known_and_steady_code_on_a_known_driver_is_skipped(earlier):
    assert Ledger((earlier,)).earlier_pass(earlier.key, earlier.output) is None


def test_the_last_result_stands_and_a_pass_keeps_the_failure_before_it():
    ledger = Ledger().merged([entry(), entry("fail")])
    assert ledger.earlier_pass(KEY, "out") is None
    ledger = ledger.merged([entry()])
    assert (ledger.entries, ledger.standing()) == ((entry("fail"), entry()), (entry(),))
    assert ledger.earlier_pass(KEY, "out") is None  # the pass may have been luck


def test_partly_unknown_code_keeps_a_result_for_each_artifact_that_it_launched():
    results = [entry(o, artifact, code=None) for o, artifact in (("fail", "a"), ("pass", "b"))]
    assert list(Ledger().merged(results).standing()) == results


@pytest.mark.parametrize(
    ("earlier", "new", "news"),
    [
        ([], entry(), True),
        ([entry()], replace(entry(), time="later", evidence="other"), False),
        ([entry("no-reference")], entry("no-reference"), False),
        ([entry()], entry(output="other"), True),
        ([entry(), entry("fail")], entry(), True),
        ([entry("fail")], entry("fail"), True),
    ],
)
def test_only_a_failure_or_a_change_is_news(earlier, new, news):
    assert Ledger().merged(earlier).is_news(new) == news


def test_what_could_not_be_read_back_is_not_written(workdir):
    add("l.json", entry())
    with pytest.raises(InputError, match="probes should be str"):
        add("l.json", entry(probes=5))
    assert ledger_file.read("l.json").entries == (entry(),)


def test_the_file_does_not_depend_on_who_finished_first(workdir):
    add("a", entry(name="x"), entry(name="y"))
    add("b", entry(name="y"), entry(name="x"))
    assert (workdir / "a").read_text() == (workdir / "b").read_text()
    assert sorted(os.listdir()) == ["a", "b"]


GOOD = ledger_file.render(Ledger((entry(),)))
DAMAGE = {
    "not JSON": GOOD[:-9],
    "some other JSON file": b"[]",
    "version 2, and this release reads 1": GOOD.replace(b'"version": 1', b'"version": 2'),
    r"entries\[0\].outcome should be Outcome": GOOD.replace(b'"pass"', b'"fine"'),
    "unknown field, 'notes'": GOOD.replace(b'"entries"', b'"notes": 1, "entries"'),
    "rtol nan and atol 0.0 are no bound": GOOD.replace(b"0.1,", b"NaN,"),
    "merge conflict at line 1": b"<<<<<<< HEAD\r\n" + GOOD,
    "merge conflict at line 3": GOOD.replace(b"\n]", b"\n>>>>>>> theirs\n]"),
    "recursion": b"[" * 200_000,
    "'entries' twice": GOOD.replace(b"\n]}", b'], "entries": []}'),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_ledger_is_named_and_never_overwritten(message, workdir):
    (workdir / "l.json").write_bytes(DAMAGE[message])
    for use in ledger_file.read, add:
        with pytest.raises(InputError, match=f"the ledger l.json: .*{message}"):
            use("l.json")
    assert (workdir / "l.json").read_bytes() == DAMAGE[message]


@given(st.integers(0, len(GOOD)), st.integers(0, 9), st.text('{}[]",:0-e.ntf\\', max_size=4))
def test_an_edit_is_refused_or_survives_a_rewrite(at, cut, text):
    try:
        ledger = ledger_file.parse(GOOD[:at] + text.encode() + GOOD[at + cut :])
    except InputError:
        return
    assert ledger_file.parse(ledger_file.render(ledger)) == ledger


def test_what_is_no_ledger_file_is_refused_at_once(workdir):
    os.mkfifo("pipe")
    with open("huge", "wb") as file:
        file.truncate(1 << 36)
    for path, message in ("pipe", "not a regular"), (".", "not a regular"), ("huge", "32 MiB"):
        with pytest.raises(InputError, match=message):
            ledger_file.read(path)


def test_a_ledger_as_an_editor_saves_it_reads_the_same():
    for encoding in "utf-8-sig", "utf-16":
        saved = GOOD.decode().replace("\n", "\r\n").encode(encoding)
        assert ledger_file.parse(saved) == Ledger((entry(),))


def test_a_link_and_the_files_mode_are_kept(workdir):
    add("real/ledger.json", entry())
    os.chmod("real/ledger.json", 0o660)
    os.symlink("real/ledger.json", "link")
    add("link", entry(name="second"))
    assert len(ledger_file.read("real/ledger.json").entries) == 2
    assert os.stat("real/ledger.json").st_mode & 0o777 == 0o660


def test_the_nearest_ledger_is_found_unless_one_is_set(workdir, monkeypatch):
    (below := workdir / "a/b").mkdir(parents=True)
    assert ledger_file.find(below) == below / "identity-ledger.json"
    add("identity-ledger.json")
    assert ledger_file.find(below) == workdir / "identity-ledger.json"
    (workdir / "a/.git").mkdir()
    assert ledger_file.find(below) == below / "identity-ledger.json"
    monkeypatch.setenv("IDENTITY_LEDGER", "other.json")
    assert str(ledger_file.find(below)) == "other.json"
    monkeypatch.setenv("HOME", str(workdir))
    monkeypatch.setenv("IDENTITY_LEDGER", "~/other.json")
    assert ledger_file.find(below) == workdir / "other.json"


@pytest.mark.parametrize(
    ("entries", "objection"),
    [
        (
            [
                entry(),
                entry("fail", claim=Claim.BIT_STABLE),
                entry("fail", artifact="old", code="o"),
            ],
            None,
        ),
        ([entry("no-reference", bound=None), entry("fail"), entry()], None),
        ([], "has no pass of within-bound on GPU, driver 580.1"),
        ([entry("no-reference")], "no pass"),
        ([entry(artifact="edited")], "no pass"),
        ([entry(name="sibling")], "no pass"),
        ([entry(platform=replace(HERE, libcuda="newer"))], "no pass"),
        ([entry(protocol=0)], "no pass"),
        ([entry("fail", dtype="float16"), entry()], "k failed within-bound in float16"),
    ],
)
def test_code_is_verified_by_a_pass_here_and_no_standing_failure(entries, objection):
    found = Ledger().merged(entries).objection("abc", [Claim.WITHIN_BOUND], HERE, "k")
    assert found is None if objection is None else objection in found


def test_the_policy_takes_known_claims_and_lets_libraries_through():
    assert Verified(claims="bit-stable").claims == ("bit-stable",)
    assert Verified().refusal(Candidate("capture", "gemm", None)) is None
    with pytest.raises(InputError, match="one or more of"):
        Verified(claims=[])


def test_batch_invariance_is_required_only_on_request():
    assert Verified().claims == ("bit-stable", "within-bound", "graph-replay")
    asked = Verified(claims=["batch-invariant"]).claims
    assert "no pass of batch-invariant" in Ledger((entry(),)).objection("abc", asked, HERE)
    assert Ledger((entry(claim=Claim.BATCH_INVARIANT),)).objection("abc", asked, HERE) is None


def test_a_pass_of_batch_invariance_is_never_skipped():
    passed = entry(claim=Claim.BATCH_INVARIANT)
    assert Ledger((passed,)).earlier_pass(passed.key, passed.output) is None


@pytest.mark.parametrize("platform", [HERE, None])
def test_a_result_from_the_cpu_never_counts_for_a_gpu(platform):
    cpu, claims = Platform(CPU, "PyTorch", None), [Claim.WITHIN_BOUND]
    assert "has no pass" in Ledger((entry(platform=cpu),)).objection("abc", claims, platform)
    assert Ledger((entry(), entry("fail", platform=cpu))).objection("abc", claims, platform) is None


def test_the_command_shows_what_stands_as_text(workdir):
    add(ledger_file.NAME, entry("fail"), entry(), entry("fail", name="[red]\x1b[2J"))

    def shown(*arguments):
        return CliRunner().invoke(main, ["ledger", *arguments]).stdout

    assert shown().startswith("[red]\\x1b[2J (code c0de, grid 1) on GPU, driver 580.1\n")
    assert f"  {KEY.digest:.12}  float32   within-bound  pass  2026-01-01  evidence\n" in shown()
    assert shown().endswith("1 pass, 1 fail, 0 no-reference\n")
    assert shown("--all").endswith("1 pass, 2 fail, 0 no-reference\n")
    failed = json.loads(shown("--json"))["entries"][0]
    assert shown("--forget", failed["digest"][:12]).endswith("1 pass, 0 fail, 0 no-reference\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent.json"], "no ledger at absent.json"), (["--forget", ""], "2 keys start with ''")],
)
def test_the_command_exits_2_and_changes_nothing_if_it_cannot_do_its_job(
    arguments, message, workdir
):
    add(ledger_file.NAME, entry(), entry(name="second"))
    result = CliRunner().invoke(main, ["ledger", *arguments])
    assert (result.exit_code, len(ledger_file.read(ledger_file.NAME).entries)) == (2, 2)
    assert message in result.stderr
