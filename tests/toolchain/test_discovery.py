import os
import shutil

import pytest

from identity.errors import IdentityWarning, ToolchainError
from identity.toolchain import discovery, nvcc, programs
from tests.headers.support import tools
from tests.support import build, finish, start, write


@pytest.fixture
def no_toolkit(monkeypatch):
    for name in (*discovery.VARIABLES, "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)


def test_each_place_gives_way_to_the_one_before(workdir, monkeypatch, no_toolkit):
    places = {
        "PATH": ("path/bin", lambda: monkeypatch.setenv("PATH", str(workdir / "path/bin"))),
        "pip wheel": ("site/nvidia/cu13/bin", lambda: monkeypatch.syspath_prepend("site")),
        "CUDA_HOME": ("home/bin", lambda: monkeypatch.setenv("CUDA_HOME", "home")),
        "CUDA_TOOLKIT_PATH": ("kit/bin", lambda: monkeypatch.setenv("CUDA_TOOLKIT_PATH", "kit")),
        "IDENTITY_TOOL": ("own", lambda: monkeypatch.setenv("IDENTITY_TOOL", "own/tool")),
    }
    for reason, (folder, announce) in places.items():
        (workdir / folder).mkdir(parents=True)
        (workdir / folder / "tool").touch(0o755)
        announce()
        assert programs.find("tool", "IDENTITY_TOOL", "") == (f"{workdir}/{folder}/tool", reason)


@pytest.fixture
def toolkit(workdir, monkeypatch, no_toolkit):
    """Makes the only toolkit, with the given targets, on a machine with the given CPU."""

    def make(machine, targets):
        for target in targets:
            files = ("lib/libnvrtc.so.13", "include/cuda_fp16.h", "include/cccl/cub/cub.cuh")
            write({f"kit/targets/{target}-linux/{file}": "" for file in files})
        uname = os.uname_result((*os.uname()[:4], machine))
        monkeypatch.setattr(os, "uname", lambda: uname)
        monkeypatch.setattr(discovery, "toolkits", lambda: [(f"{workdir}/kit", "CUDA_HOME")])
        return workdir / "kit"

    return make


def find_nvrtc():
    return discovery.find("libnvrtc", "IDENTITY_NVRTC", ["lib/libnvrtc.so.13"], lambda: None, "")


@pytest.mark.parametrize(
    ("machine", "targets", "chosen"),
    [
        ("aarch64", ["sbsa", "x86_64"], "sbsa"),
        ("aarch64", ["aarch64", "x86_64"], "aarch64"),
        ("aarch64", ["aarch64", "sbsa"], "sbsa"),
        ("x86_64", ["aarch64", "sbsa", "x86_64"], "x86_64"),
    ],
)
def test_the_library_and_headers_come_from_this_cpus_target(toolkit, machine, targets, chosen):
    kit = toolkit(machine, targets)
    target = f"{kit}/targets/{chosen}-linux"
    assert find_nvrtc() == (f"{target}/lib/libnvrtc.so.13", "CUDA_HOME")
    for tool in (f"{kit}/lib/libnvrtc.so.13", find_nvrtc().path):
        headers = discovery.toolkit_headers(tool, (13, 0))
        assert headers == (f"{target}/include", f"{target}/include/cccl")


@pytest.mark.parametrize(
    ("machine", "targets"), [("x86_64", ["aarch64", "sbsa"]), ("aarch64", ["x86_64"])]
)
def test_another_cpus_target_is_never_used(toolkit, machine, targets):
    kit = toolkit(machine, targets)
    assert discovery.toolkit_headers(f"{kit}/lib/libnvrtc.so.13", (13, 0)) == ()
    with pytest.raises(ToolchainError, match="libnvrtc was not found"):
        find_nvrtc()


def test_a_wheel_borrows_the_headers_of_an_arm_servers_toolkit(toolkit, workdir):
    include = toolkit("aarch64", ["sbsa"]) / "targets/sbsa-linux/include"
    write({include / "cuda_runtime_api.h": "#define CUDART_VERSION 13000"})
    headers = discovery.toolkit_headers(f"{workdir}/nvidia/cu13/lib/libnvrtc.so.13", (13, 0))
    assert headers == (str(include), f"{include}/cccl")


@pytest.fixture
def nvccs(workdir, monkeypatch, no_toolkit):
    """Makes wheels with headers of CUDA 13.0, and after them a toolkit with those of `system`."""

    def make(system=13010, **wheels):
        write({f"site/nvidia_{name}-{v}.dist-info/RECORD": "" for name, v in wheels.items()})
        for home, version in ("site/nvidia/cu13", 13000), ("kit", system):
            files = {"bin/nvcc": "", "include/cuda_fp16.h": ""}
            files["include/cuda_runtime_api.h"] = f"#define CUDART_VERSION {version}"
            write({f"{home}/{name}": text for name, text in files.items()})
        kits = [(f"{workdir}/site/nvidia/cu13", "pip wheel"), (f"{workdir}/kit", "usual folder")]
        monkeypatch.setattr(discovery, "toolkits", lambda: kits)
        monkeypatch.setenv("PATH", "")

    return make


@pytest.mark.parametrize("newer", ["cuda_nvcc", "nvvm", "cuda_crt"])
def test_an_nvcc_of_mixed_wheels_gives_way_unless_it_is_named(nvccs, workdir, monkeypatch, newer):
    nvccs(**dict.fromkeys(["cuda_nvcc", "nvvm", "cuda_crt"], "13.0.88") | {newer: "13.5.37"})
    reason = "usual folder, as the first nvcc (pip wheel) mixes CUDA 13.0 and 13.5"
    assert nvcc.find() == (f"{workdir}/kit/bin/nvcc", reason)
    monkeypatch.setenv("IDENTITY_NVCC", "site/nvidia/cu13/bin/nvcc")
    assert nvcc.find().reason == "IDENTITY_NVCC"


@pytest.mark.parametrize(("system", "version"), [(13010, "13.0.48"), (12040, "13.5.37")])
def test_the_first_nvcc_stays_if_it_matches_or_no_later_one_would_do(nvccs, system, version):
    nvccs(system, cuda_nvcc=version, cuda_crt="13.0.88")
    assert nvcc.find().reason == "pip wheel"


@pytest.mark.parametrize(
    ("release", "home"),
    [((13, 0), "site/nvidia/cu13"), ((13, 1), "kit"), ((13, 5), "site/nvidia/cu13")],
)
def test_nvrtc_prefers_the_headers_of_its_release_to_those_beside_it(nvccs, workdir, release, home):
    nvccs()
    headers = discovery.toolkit_headers(f"{workdir}/site/nvidia/cu13/lib/libnvrtc.so.13", release)
    assert headers == (f"{workdir}/{home}/include",)


def test_an_nvrtc_without_a_seed_compiles_but_is_not_cached(monkeypatch):
    monkeypatch.setattr(discovery, "REPRODUCIBLE", (99, 0))
    with pytest.warns(IdentityWarning, match="compiler-too-old"):
        artifact = build()
    assert artifact.data and artifact.key is None


def test_a_failure_lists_where_it_looked(monkeypatch, no_toolkit):
    monkeypatch.setenv("CUDA_HOME", "/no/toolkit")
    with pytest.raises(ToolchainError, match=r"/no/toolkit \(CUDA_HOME\).*a-package"):
        programs.find("no-such-tool", "IDENTITY_TOOL", "a-package")


def test_an_override_that_is_wrong_is_not_passed_over(monkeypatch):
    monkeypatch.setenv("IDENTITY_NVRTC", "/no/libnvrtc.so")
    with pytest.raises(ToolchainError, match="IDENTITY_NVRTC"):
        build()


def test_switching_nvrtc_in_mid_process_changes_the_key(workdir):
    library = tools().library.path
    shutil.copy(library, copy := workdir / os.path.basename(library))
    with open(copy, "ab") as file:
        file.write(b"patched")
    code = """
        import os
        first = build()
        os.environ["IDENTITY_NVRTC"] = sys.argv[1]
        second = build()
        del os.environ["IDENTITY_NVRTC"]
        print(second.origin, second.key not in (first.key, None), build().key == first.key)
    """
    assert finish(start(code, copy)) == "compiled True True"
    copy.unlink()
