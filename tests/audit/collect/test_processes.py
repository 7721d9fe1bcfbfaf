"""What really runs, with real libraries loaded into real processes."""

import base64
import contextlib
import hashlib
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import msgpack._cmsgpack
import pytest

from identity import audit, toolchain
from identity.audit import document, gather
from identity.errors import InputError
from identity.files import FileHashes
from identity.graph.launches import Argument, LaunchSet
from identity.records import replace
from tests.audit.support import codes, recorded, run
from tests.support import build, finish, start, write

pytestmark = pytest.mark.usefixtures("workdir")

SITE = "env/lib/python3/site-packages"
IN_WHEEL = "nvidia/cu13/lib/libcublas.so.99"  # a version that no real wheel here can have
LOADER = """
import ctypes, sys
libraries = [ctypes.CDLL(path) for path in sys.argv[1:]]
print(flush=True)
sys.stdin.read()
"""


def library(path, flavour=b""):
    """A small shared library under the name of one of CUDA's."""
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(Path(msgpack._cmsgpack.__file__).read_bytes() + flavour)
    return path


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def wheel(name="nvidia_cublas-13.1.0.3", flavour=b""):
    path = library(f"{SITE}/{IN_WHEEL}", flavour)
    noted = base64.urlsafe_b64encode(bytes.fromhex(sha256(path))).decode().rstrip("=")
    records = {name: f"{IN_WHEEL},sha256={noted},1", "torch-2.11.0": ""}
    write({f"{SITE}/{package}.dist-info/RECORD": text for package, text in records.items()})
    return path


@contextlib.contextmanager
def job(*libraries, prefix=(), **variables):
    command = [*prefix, sys.executable, "-c", LOADER, *libraries]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={**os.environ, **variables}, **pipes) as process:
        assert process.stdout.readline()
        yield process.pid


def test_a_mapped_library_has_its_path_version_package_and_hash():
    path = wheel()
    with job(path, library("libunrelated.so.1")) as pid:
        report = run("audit", "--pid", pid, "--json")
    assert report["runtime"]["libraries"] == [
        {
            "name": "libcublas",
            "sha256": sha256(path),
            "version": "13.1.0.3",
            "package": "nvidia-cublas",
            "path": str(path),
        }
    ]
    assert (report["pid"], report["runtime"]["live"], codes(report)) == (pid, None, [])


def test_of_two_wheels_that_wrote_one_path_the_last_is_named():
    wheel("nvidia_cublas_cu12-12.9.1.4", b"older")
    with job(wheel("nvidia_cublas_cu13-13.1.0.3")) as pid:
        report = audit.report(pid)
    [found] = report.runtime.libraries
    assert (found.package, found.version, codes(report)) == ("nvidia-cublas-cu13", "13.1.0.3", [])


def test_a_process_that_has_nothing_of_cuda_is_said_to():
    with job() as pid:
        assert "none of CUDA's is loaded" in run("audit", "--pid", pid)


def test_a_library_that_cannot_be_read_is_unknown():
    prefix = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") if os.geteuid() == 0 else ()
    if prefix and (not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode):
        pytest.skip("root can read every file")
    path = library("libcublas.so.99")
    with job(path, prefix=prefix) as pid:
        path.chmod(0)
        command = [*prefix, sys.executable, "-m", "identity", "audit", f"--pid={pid}", "-o", "r"]
        subprocess.run(command, check=True)
    report = audit.read("r")
    assert (codes(report), report.runtime.libraries[0].sha256) == (["library-unreadable"], None)
    assert "unreadable" in run("diff", "r", "r", status=1)


def test_a_library_from_conda_is_traced_to_its_package():
    path = library("conda/lib/libcudnn.so.99")
    Path("conda/conda-meta").mkdir()
    Path("conda/conda-meta/libcudnn-9.10.2.21-h7_0.json").write_text(
        '{"files": ["lib/libcudnn.so.99"]}'
    )
    with job(path) as pid:
        [found] = audit.report(pid).runtime.libraries
    assert (found.package, found.version) == ("libcudnn", "9.10.2.21")


def test_variables_enter_a_report_but_secrets_do_not():
    secrets = dict.fromkeys(("HF_TOKEN", "NCCL_SECRET", "CUDA_KEY", "IDENTITY_TOKEN"), "hunter2")
    with job(NVIDIA_TF32_OVERRIDE="0", CUDA_VISIBLE_DEVICES="3", **secrets) as pid:
        report = audit.report(pid)
    assert report.runtime.environment["NVIDIA_TF32_OVERRIDE"] == "0"
    assert report.runtime.placement["CUDA_VISIBLE_DEVICES"] == "3"
    assert "hunter2" not in json.dumps(document.to_document(report))


def test_the_identity_does_not_depend_on_where_a_library_lies():
    reports = []
    for folder, flavour in (("here", b""), ("there", b""), ("other", b"2")):
        with job(library(f"{folder}/libnccl.so.99", flavour)) as pid:
            reports.append(audit.report(pid).digest)
    assert reports[0] == reports[1] != reports[2]


def test_a_helper_of_the_driver_is_listed_but_is_no_part_of_the_identity():
    with job() as plain, job(library("libnvidia-ml.so.580.65.06")) as logging:
        without, with_it = audit.report(plain), audit.report(logging)
    assert [helper.version for helper in with_it.runtime.helpers] == ["580.65.06"]
    assert without.digest == with_it.digest


def test_one_library_from_two_installs_is_found():
    with job(library("a/libcudart.so.99"), library("b/libcudart-0123abcd.so.98.9.1", b"2")) as pid:
        [finding] = audit.report(pid).findings
    assert (finding.code, finding.severity) == ("library-duplicated", "warning")
    assert "a/libcudart.so.99" in finding.message
    assert "(98.9.1)" in finding.message


@pytest.mark.parametrize(("flavour", "expected"), [(b"older", ["library-shadowed"]), (b"", [])])
def test_a_library_that_shadows_the_installed_one_is_found_unless_it_is_equal(flavour, expected):
    wheel()
    with job(library(f"{SITE}/other.so"), library("stray/libcublas.so.99.0.2", flavour)) as pid:
        assert codes(audit.report(pid)) == expected


def test_a_library_that_is_not_what_its_wheel_installed_is_found():
    with job(library(wheel(), b"patched")) as pid:
        assert codes(audit.report(pid)) == ["library-modified"]


@pytest.mark.parametrize("code", ["library-deleted", "library-replaced"])
def test_a_library_that_went_away_is_never_given_the_hash_of_its_successor(code):
    path = library("libcublas.so.99")
    loaded = sha256(path)
    with job(path) as pid:
        path.unlink()
        if code == "library-replaced":
            library(path, b"new")
        report = run("audit", "--pid", pid, "--json", status=1)
    assert codes(report) == [code]
    assert report["runtime"]["libraries"][0]["sha256"] in (loaded, None)  # None without privileges


def test_a_deleted_library_that_nfs_keeps_under_another_name_is_still_seen():
    original = toolchain.select("nvrtc", FileHashes()).compiler.parts[1].path
    path = Path(shutil.copy(original, "libnvrtc-builtins.so")).absolute()
    with job(path) as pid:
        path.rename(".nfs000000000a1b2c3d00000001")
        report = audit.report(pid)
    [found] = report.runtime.libraries
    assert (found.name, found.sha256) == ("libnvrtc-builtins", sha256(original))
    assert "library-deleted" in codes(report)


def test_a_library_that_was_overwritten_in_place_is_found():
    path = library("lib/libcublas.so.99")
    time.sleep(0.05)
    with job(path) as pid:
        time.sleep(0.05)
        with open(path, "ab") as file:
            file.write(b"new")
        report = audit.report(pid)
    assert (codes(report), report.runtime.libraries[0].sha256) == (["library-replaced"], None)


def test_a_process_in_another_mount_namespace_is_read_through_proc():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"]).returncode:
        pytest.skip("needs the right to make a mount namespace")
    ours, theirs = library("lib/libnccl.so.99"), library("image/libnccl.so.99", b"theirs")
    prefix = ("unshare", "-m", "sh", "-c", 'mount --bind image lib && exec "$@"', "sh")
    with job(ours, prefix=prefix) as pid:
        [found] = audit.report(pid).runtime.libraries
    assert (found.path, found.sha256) == (str(ours), sha256(theirs))


def test_a_process_that_is_gone_is_a_clear_error():
    with job() as pid:
        pass
    with pytest.raises(InputError, match=f"there is no process {pid}"):
        audit.report(pid)


def test_a_report_changes_nothing_that_it_reports():
    script = """
        first = identity.audit.report()
        assert identity.audit.report().digest == first.digest
        assert identity.audit.runtime() == first.runtime
        assert not {"torch", "numpy"} & sys.modules.keys()
        maps = open("/proc/self/maps").read()
        assert "libnvrtc" not in maps and "libcuda.so" not in maps
        build()
        assert "libnvrtc" in [library.name for library in identity.audit.runtime().libraries]
    """
    finish(start(script))


def test_a_report_from_inside_has_the_policies_in_force():
    pytest.importorskip("torch")
    script = """
        import torch
        identity.audit.write(identity.audit.report(), "before.json")
        torch.backends.cudnn.benchmark = True
        identity.audit.write(identity.audit.report(), "after.json")
    """
    finish(start(script))
    before, after = audit.read("before.json"), audit.read("after.json")
    assert list(map(str, audit.compare(before, after))) == [
        "policy torch cudnn_benchmark: false -> true"
    ]
    assert "cudnn.benchmark" in after.findings[0].message
    assert "torch" in after.runtime.frameworks


def test_a_report_from_inside_has_what_cupy_loaded_and_its_compiler(monkeypatch):
    from identity.integrations import cupy_modules
    from identity.runtime import registry

    artifact = build(name="cupy_add.cu")
    monkeypatch.setattr(registry, "_loaded", {})
    cupy_modules.register(SimpleNamespace(ptr=1), artifact, ())
    report = audit.report()
    assert ("cupy_add.cu", artifact.digest) in [(s.path, s.artifact) for s in report.built]
    assert artifact.compiler in report.compilers


def test_a_report_keeps_its_digest_whatever_nan_a_kernel_was_given():
    [graph] = recorded("fp32").runtime.live.graphs
    kernel = replace(graph.launches.kernels[0], arguments=(Argument(0, 4, -math.nan),))
    report = gather.from_inside([replace(graph, launches=LaunchSet((kernel,)))])
    audit.write(report, "r.json")
    [saved] = audit.read("r.json").runtime.live.graphs
    assert math.isnan(saved.launches.kernels[0].arguments[0].value)


def test_a_report_that_cannot_be_saved_is_a_clear_error():
    with pytest.raises(InputError, match="no/where cannot be written"):
        audit.write(recorded("machine"), "no/where")


def test_a_framework_that_was_upgraded_since_its_import_has_the_version_that_runs(monkeypatch):
    Path("site/vllm-0.12.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(Path("site").absolute())
    assert audit.runtime().frameworks["vllm"] == "0.12.0"
    monkeypatch.setitem(sys.modules, "vllm", module := type(sys)("vllm"))
    module.__version__ = "0.11.0"
    assert audit.runtime().frameworks["vllm"] == "0.11.0"
