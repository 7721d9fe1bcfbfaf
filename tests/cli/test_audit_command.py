import hashlib
import os
import shutil
from pathlib import Path

import pytest

import identity
from identity import toolchain
from identity.cuda import device
from identity.files import FileHashes
from tests.audit.support import RECORDED, codes, run, run_apart
from tests.support import KERNEL, PROJECT, write

BUILD = ("k.cu", "-I", "inc", "-D", "BK=32", "--arch", "sm_90")


@pytest.fixture(autouse=True)
def project(workdir):
    write({"k.cu": '#include "tile.h"' + KERNEL, "inc/tile.h": "#define V BK"})


def test_a_source_has_its_manifest_key_and_artifact():
    [source] = run("audit", *BUILD, "--json")["sources"]
    artifact = identity.compile(
        Path("k.cu"), arch="sm_90", include_dirs=["inc"], options=["-DBK=32"]
    )
    assert (source["key"], source["artifact"]) == (artifact.key, artifact.digest)
    assert source["manifest"]["files"] == {"1:tile.h": hashlib.sha256(b"#define V BK").hexdigest()}
    assert source["manifest"]["absent"] == ["0:tile.h"]
    text = run("audit", *BUILD)
    assert all(part in text for part in ("inc/tile.h", artifact.key[:12], "from the cache"))


def test_the_identity_depends_on_neither_the_cache_nor_the_place_nor_the_order(workdir):
    write({"a.cu": "#define V 1" + KERNEL})
    cold, warm = run_apart("audit", "a.cu", *BUILD), run_apart("audit", *BUILD, "a.cu")
    assert (cold["sources"][0]["origin"], warm["sources"][0]["origin"]) == ("compiled", "disk")
    moved = shutil.copytree(workdir, workdir.with_name(f"{workdir.name}-moved"))
    elsewhere = run_apart("audit", moved / "a.cu", *BUILD, cwd=moved)
    assert cold["identity"] == warm["identity"] == elsewhere["identity"]


def test_the_audit_shows_which_compiler_was_chosen_and_why(monkeypatch):
    path = toolchain.select("nvrtc", FileHashes()).compiler.parts[0].path
    monkeypatch.setenv("IDENTITY_NVRTC", path)
    text = run("audit")
    assert "found by IDENTITY_NVRTC" in text
    assert path in text


def test_a_missing_compiler_stops_only_an_audit_that_needs_it(monkeypatch):
    monkeypatch.setenv("IDENTITY_NVRTC", "nowhere.so")
    assert "compiler-missing" in codes(run("audit", "--json"))
    assert "nowhere.so" in run("audit", *BUILD, status=2)


def test_without_a_gpu_it_picks_a_target_and_says_which():
    if device.devices():
        pytest.skip("needs a machine without a GPU")
    report = run("audit", *BUILD[:-2], "--json")
    assert (report["runtime"]["driver"], report["runtime"]["devices"]) == (None, [])
    assert report["sources"][0]["arch"] in report["findings"][-1]["message"]
    assert (
        run("audit", *BUILD[:-2], "--option=-arch=sm_80", "--json")["sources"][0]["arch"] == "sm_80"
    )


def test_a_volatile_construct_is_an_error_with_its_place():
    write({"inc/tile.h": "\n#define V __TIME__[0]"})
    report = run("audit", *BUILD, "--json", status=1)
    finding = report["findings"][0]
    assert (finding["code"], finding["severity"]) == ("volatile-macro", "error")
    assert finding["file"] and finding["line"] and finding["remedy"]
    assert report["sources"][0]["key"] is None


def test_a_source_that_does_not_compile_shows_the_log_and_spares_the_others():
    write({"bad.cu": "__global__ void k() { nonsense; }"})
    report = run("audit", "bad.cu", *BUILD, "--json", status=1)
    assert '"nonsense" is undefined' in report["findings"][0]["message"]
    assert [bool(source["artifact"]) for source in report["sources"]] == [False, True]


def test_headers_of_another_release_are_found():
    write({"inc/cuda_runtime_api.h": "#define CUDART_VERSION  11080"})
    assert "with the headers of CUDA 11.8" in run("audit", *BUILD)


def test_an_unsafe_store_is_an_error_and_the_audit_goes_on(store_dir):
    store_dir.mkdir()
    store_dir.chmod(0o777)
    report = run("audit", *BUILD, "--json", status=1)
    assert "store-unsafe" in codes(report)
    assert "chmod 700" in report["store"]["problem"]
    assert report["sources"][0]["artifact"]


def test_against_fails_only_on_drift_that_matters(monkeypatch):
    run("audit", *BUILD, "-o", "good.json")
    monkeypatch.setenv("CUDA_MODULE_LOADING", "EAGER")
    assert "No drift from good.json" in run("audit", *BUILD, "--against", "good.json")
    write({"inc/tile.h": "#define V (BK + 1)"})
    drift = run("audit", *BUILD, "--against", "good.json", "--json", status=1)["findings"][0]
    subjects = [line.partition(":")[0] for line in drift["message"].splitlines()[1:]]
    assert subjects == ["source k.cu sm_90 header tile.h", "source k.cu sm_90 artifact"]


def test_a_source_that_stopped_compiling_is_unknown_and_not_said_to_have_lost_its_text():
    run("audit", *BUILD, "-o", "good.json")
    write({"inc/tile.h": "nonsense"})
    report = run("audit", *BUILD, "--against", "good.json", "--json", status=1)
    assert codes(report) == ["drift-unknown", "compile-failed"]


def test_unknown_kernels_fail_the_gate_with_a_remedy_and_can_be_accepted_apart_from_drift():
    fp32, tf32 = RECORDED / "fp32.json", RECORDED / "tf32.json"
    for command in (("audit", "--from", fp32, "--against", fp32), ("diff", fp32, fp32)):
        assert "identity.install()" in run(*command, "--html", "page.html", status=1)
        assert "identity.install()" in Path("page.html").read_text()
    write({"pyproject.toml": '[tool.identity.severity]\ndrift-unknown = "warning"'})
    run("audit", "--from", fp32, "--against", fp32)
    run("audit", "--from", tf32, "--against", fp32, status=1)


def test_a_saved_report_is_judged_afresh_by_a_new_baseline_or_new_rules():
    write({"old.toml": 'versions.nvrtc = "<12"', "new.toml": 'versions.nvrtc = ">12"'})
    run("audit", "-o", "bare.json")
    run("audit", *BUILD, "--against", "bare.json", "--rules", "old.toml", "-o", "r.json", status=1)
    saved = ("audit", "--from", "r.json")
    assert {"drift", "rule-broken"} <= {*codes(run(*saved, "--json", status=1))}
    run(*saved, "--against", "r.json", "--rules", "new.toml")


def test_a_report_or_a_page_replaces_nothing_but_its_like():
    for _ in range(2):
        run("audit", "-o", "a.json", "--html", "a.html")
    before = {name: Path(name).read_bytes() for name in ("k.cu", "a.json")}
    assert "k.cu exists and is not a report" in run("audit", "-o", "k.cu", status=2)
    assert "is not a page" in run(
        "diff", "--html", "a.json", *[RECORDED / "fp32.json"] * 2, status=2
    )
    assert before == {name: Path(name).read_bytes() for name in before}


def test_a_bare_audit_covers_the_kernels_of_the_project(monkeypatch):
    write({"pyproject.toml": PROJECT})
    monkeypatch.chdir("inc")
    assert [s["arch"] for s in run("audit", "--json")["sources"]] == ["sm_80", "sm_90"]
    [source] = run("audit", "--arch", "sm_86", "-DX", "--kind", "ptx", "--json")["sources"]
    assert (source["arch"], source["kind"]) == ("sm_86", "ptx")
    assert source["options"] == ["-DBK=32", "-DX"]


def test_the_rules_decide_the_exit_status():
    write({"strict.toml": '[versions]\nnvrtc = "<12"'})
    assert "but the rule is <12" in run("audit", "--rules", "strict.toml", status=1)
    write({"lax.toml": '[versions]\nnvrtc = "<12"\n[severity]\nrule-broken = "warning"'})
    run("audit", "--rules", "lax.toml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("missing.cu",), "missing.cu cannot be read"),
        (("k.cu", "--arch", "sm_1"), "has no target"),
        (("k.cu", "-o", "k.cu"), "also an input"),
        (("-o", "no/where.json"), "there is no folder"),
        (("k.cu", "--pid", os.getpid()), "only one of"),
        (("--pid", os.getpid(), "-DX"), "nothing is compiled"),
        (("--rebuild",), "needs a SOURCE"),
        (("--against", "k.cu"), "not a report"),
        (("--rules", "missing.toml"), "cannot be read"),
    ],
)
def test_a_command_that_cannot_do_its_job_says_why(arguments, message):
    assert message in run("audit", *arguments, status=2)
