import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import identity
from identity.cli import main
from identity.verify import known_answers


def test_the_known_answer_is_what_the_host_computes():
    a, b = known_answers.operands()
    assert known_answers.checksum(a + b) == 392344090.5 == known_answers.CHECKSUM
    assert (known_answers.wrong_sums(a, b, a + b), known_answers.wrong_sums(a, b, a + b + 1)) == (
        0,
        1 << 20,
    )


def test_the_known_kernels_compile_and_are_cached():
    artifact = identity.compile(known_answers.SOURCE, arch="sm_80")
    assert artifact.key
    assert known_answers.LETTER in artifact.data


def test_without_a_gpu_it_says_so_and_exits_2():
    result = subprocess.run(
        [sys.executable, "-m", "identity", "selftest", "--json"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: the self-test needs a GPU")


@pytest.mark.gpu
def test_it_reaches_the_known_answer_and_catches_the_planted_fault():
    result = CliRunner().invoke(main, ["selftest", "--bench", "--json"])
    assert result.exit_code == 0, (result.output, result.exception)
    report = json.loads(result.stdout)
    evidence = {step["name"]: step["evidence"] for step in report["steps"]}
    assert evidence["replay"] == "0 of 1048576 sums wrong, checksum 392344090.5"
    assert evidence["fault"] == "caught: 1048576 of 1048576 sums wrong, checksum 393392666.5"
    assert list(report["microseconds"]) == ["to_device", "kernel", "to_host", "cpu"]
    assert min(report["microseconds"].values()) > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new", "step"),
    [("a[i] + b[i];", "a[i] - b[i];", "replay"), (" + 1.0f", "", "fault"), ("gpu", "cpu", "load")],
)
def test_it_fails_when_a_kernel_is_not_what_it_should_be(old, new, step, workdir, monkeypatch):
    (workdir / "edited.cu").write_text(known_answers.SOURCE.read_text().replace(old, new))
    monkeypatch.setattr(known_answers, "SOURCE", workdir / "edited.cu")
    result = CliRunner().invoke(main, ["selftest"])
    assert result.exit_code == 1
    assert result.stdout.splitlines()[-2].split()[:2] == [step, "FAILED"]
