import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from identity import audit
from tests.audit.support import codes, run, run_apart
from tests.support import KERNEL, REPO, finish, start

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Three running jobs, of which one uses TF32: name -> (pid, the report that it saved)."""
    pytest.importorskip("torch")
    folder, started = tmp_path_factory.mktemp("jobs"), {}
    variables = {**os.environ, "IDENTITY_CACHE_DIR": str(folder / "store")}
    for name in ("fp32", "again", "tf32"):
        command = [sys.executable, REPO / "tests/audit/job.py", folder / f"{name}.json", name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started[name] = subprocess.Popen(command, env=variables, text=True, **pipes)
    try:
        assert [job.stdout.readline() for job in started.values()] == ["stable\n"] * 3
        yield {name: (job.pid, folder / f"{name}.json") for name, job in started.items()}
    finally:
        for job in started.values():
            job.kill()
            job.communicate()


def test_the_audit_shows_the_real_device_and_driver(workdir):
    query = ["nvidia-smi", "--query-gpu=uuid,name,compute_cap,driver_version", "--format=csv"]
    known = subprocess.check_output(query, text=True).splitlines()
    Path("k.cu").write_text("#define V 1" + KERNEL)
    report = run_apart("audit", "k.cu", "-o", "machine.json")
    gpu, driver = report["runtime"]["devices"][0], report["runtime"]["driver"]
    major, minor = gpu["capability"]
    assert f"{gpu['uuid']}, {gpu['name']}, {major}.{minor}, {driver['kernel_module']}" in known
    libcuda = Path(driver["libcuda_path"]).read_bytes()
    assert driver["libcuda"] == hashlib.sha256(libcuda).hexdigest()
    assert report["sources"][0]["arch"] == f"sm_{major}{minor}"
    assert gpu["name"] in run("audit", "--from", "machine.json")
    assert run_apart("audit", "k.cu", "--against", "machine.json")["identity"] == report["identity"]


def test_a_report_sees_the_gpu_without_initialising_cuda():
    script = """
        first, second = identity.audit.report(), identity.audit.report()
        assert first.runtime.devices and first.runtime.driver.libcuda
        assert first.digest == second.digest
        assert "libcuda.so" not in open("/proc/self/maps").read()
        assert identity.cuda.device.devices() == first.runtime.devices
        assert identity.audit.runtime().driver == first.runtime.driver
    """
    finish(start(script))


def test_audit_pid_describes_a_running_pytorch_job(jobs, workdir, monkeypatch):
    pid, saved = jobs["fp32"]
    monkeypatch.setenv("IDENTITY_CACHE_DIR", str(saved.with_name("store")))
    document = run_apart("audit", "--pid", pid, "-o", "outside.json")
    outside, inside = audit.read("outside.json").runtime, audit.read(saved).runtime
    libraries = {library.name: library for library in outside.libraries}
    assert {"libcuda", "libcudart", "libcublas", "libcudnn", "libnccl"} <= libraries.keys()
    assert all(library.sha256 for library in outside.libraries)
    assert libraries["libtorch_cuda"].package == "torch"
    assert libraries["libcuda"].version == outside.driver.kernel_module
    assert outside.frameworks["torch"] == inside.frameworks["torch"]
    assert (outside.libraries, outside.devices) == (inside.libraries, inside.devices)
    assert not {"library-modified", "library-replaced", "driver-mismatch"} & {*codes(document)}


def test_a_report_from_inside_adds_policies_artifacts_and_graphs(jobs):
    live = audit.read(jobs["tf32"][1]).runtime.live
    [policy], [artifact], [graph] = live.policies, live.artifacts, live.graphs
    assert policy.fields["matmul_precision"] == "tf32"
    [ours] = [kernel for kernel in graph.launches.kernels if kernel.symbol == "scale"]
    assert (artifact.name, artifact.artifact) == ("scale.cu", ours.code.digest)


def test_diff_puts_tf32_first_and_shows_the_kernels_that_changed(jobs):
    result = run("diff", jobs["fp32"][1], jobs["tf32"][1], "--json", status=1)
    first, *rest = result["groups"][1]["changes"]
    assert (first["subject"], first["before"], first["after"]) == (
        "torch matmul_precision",
        "ieee",
        "tf32",
    )
    assert {change["area"] for change in rest if change["matters"]} == {"kernel"}
    assert any("replaced" in c["subject"] and "gemm" in c["before"].lower() for c in rest)


def test_equal_jobs_have_one_identity_and_diff_names_the_odd_one(jobs):
    result = run("diff", *(saved for _, saved in jobs.values()), "--json", status=1)
    assert result["odd"] == [str(jobs["tf32"][1])]
