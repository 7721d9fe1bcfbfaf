import os
import subprocess
import sys
import tomllib

import pytest

from identity.policies.ledger import file as ledger_file
from tests.support import REPO, write

(PLUGIN,) = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["entry-points"][
    "pytest11"
].values()

SUITE = """
import identity, pytest

@pytest.mark.parametrize("factor", [2, 3])
def test_scale(verify_kernel, factor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "__global__ void scale(float* x) { x[threadIdx.x] *= %d; }" % factor
    verdict = verify_kernel(
        identity.compile(source).load()["scale"],
        lambda probe: probe.inout(probe.normal(32)),
        reference=lambda x: 2 * x, grid=1, block=32,
    )
    print(verdict)
"""


def run_pytest(*arguments, **variables):
    command = [sys.executable, "-m", "pytest", "-qs", "-p", PLUGIN, *arguments]
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
    return subprocess.run(command, env=variables, capture_output=True, text=True).stdout


def test_a_suite_that_does_not_use_the_fixture_imports_next_to_nothing(workdir):
    body = "print([m for m in sorted(sys.modules) if m.startswith(('identity', 'numpy', 'cuda'))])"
    write({"test_other.py": f"import sys\ndef test(): {body}"})
    ours = ["identity.errors", "identity.forks", "identity.lazy", "identity.verify", PLUGIN]
    assert str(["identity", *ours, "identity.version"]) in run_pytest()


def test_without_a_gpu_the_fixture_skips(workdir):
    write({"test_scale.py": SUITE})
    assert "2 skipped" in run_pytest(CUDA_VISIBLE_DEVICES="")
    assert not (workdir / ledger_file.NAME).exists()


def test_without_a_gpu_batch_invariance_is_checked_on_the_cpu(workdir):
    pytest.importorskip("torch")
    suite = """
def test_rows(verify_batch_invariance):
    verify_batch_invariance(lambda x: 2 * x, lambda probe: probe.normal(8, 4))

def test_centred(verify_batch_invariance):
    verify_batch_invariance(lambda x: x - x.mean(0), lambda probe: probe.normal(8, 4))
"""
    write({"test_batches.py": suite})
    output = run_pytest(CUDA_VISIBLE_DEVICES="")
    assert "1 failed, 1 passed" in output
    assert "row 0 depends on the batch's size" in output
    found = [(e.key.name, e.outcome) for e in ledger_file.read(ledger_file.NAME).entries]
    assert found == [("test_centred", "fail"), ("test_rows", "pass")]


@pytest.mark.gpu
def test_the_fixture_fails_a_wrong_kernel_and_keeps_the_projects_ledger(workdir):
    write({"test_scale.py": SUITE})
    first = run_pytest()
    assert "1 failed, 1 passed" in first
    assert "32 of 32 values outside" in first
    assert len(ledger_file.read(ledger_file.NAME).entries) == 6
    assert run_pytest("-k", "2").count("(from the ledger)") == 3
    forced = run_pytest("-k", "2", "--identity-force")
    assert "1 passed" in forced
    assert "(from the ledger)" not in forced
