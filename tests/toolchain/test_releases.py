"""A compiler with parts or headers of another release, and the compiles that fail for it."""

import pickle
from pathlib import Path

import pytest

from identity.errors import CompileError
from identity.toolchain import releases
from tests.audit.support import codes, run
from tests.headers.support import tools
from tests.support import build, write

OLD_HEADERS = {"old/cuda_runtime_api.h": "#define CUDART_VERSION 11080\n"}
NEEDS_NEWER = "#include <cuda_runtime_api.h>\n#define V added_later"


@pytest.fixture
def mixed_nvcc(workdir, monkeypatch, lean_nvcc):
    """The real nvcc, among the wheels of another release, whose ptxas refuses its PTX."""
    real = {part.name: Path(part.path) for part in tools("nvcc").compiler.parts if part.path}
    banner = "Cuda compilation tools, release 12.1, V12.1.105"
    home = workdir / "nvidia/cu13"
    write(
        {
            home / "bin/ptxas": f"#!/bin/sh\n# {banner}\necho Unsupported .version; exit 255",
            home / "bin/nvcc.profile": (
                f"CICC_PATH = {real['cicc'].parent}\n"
                f"NVVMIR_LIBRARY_DIR = {real['libdevice'].parent}\n"
                f"PATH += {home}/bin:{real['fatbinary'].parent}:\n"
                f'INCLUDES += "-I{home}/include"\n'
            ),
            home / "include/cuda_runtime.h": "",
            home / "include/cuda_runtime_api.h": "#define CUDART_VERSION 12020\n",
            home / "include/crt/host_config.h": "",
            "nvidia_cuda_crt-12.3.52.dist-info/RECORD": "",
        }
    )
    (home / "bin/nvcc").write_bytes(real["nvcc"].read_bytes())
    for name in ("nvcc", "ptxas"):
        (home / "bin" / name).chmod(0o755)
    monkeypatch.setenv("IDENTITY_NVCC", str(home / "bin/nvcc"))


def failure(source, **keywords):
    with pytest.raises(CompileError) as caught:
        build(source, **keywords)
    return caught.value


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc", "tileiras"])
def test_a_sound_install_has_no_mismatch(compiler):
    assert list(releases.mismatches(tools(compiler))) == []


@pytest.mark.parametrize("arguments", [(), ("--compiler", "nvcc")])
def test_an_audit_names_each_part_of_another_release_used_or_not(mixed_nvcc, arguments):
    said = run("audit", *arguments)
    assert "ptxas 12.1.105, the crt headers 12.3.52" in said
    assert "the headers of CUDA 12.2" in said
    assert "'cuda-toolkit[crt,nvcc,nvvm]==12.2.*'" in said


def test_mixed_parts_explain_a_failure_of_ptxas_but_not_a_syntax_error(mixed_nvcc):
    assert "ptxas 12.1.105" in str(failure("#define V 1", compiler="nvcc", kind="cubin"))
    assert "compiler-mismatch" not in codes(failure("#define V (", compiler="nvcc"))


@pytest.mark.parametrize("source", [NEEDS_NEWER, "#include <added_later.h>"])
def test_old_headers_are_shown_with_a_failure_and_kept_out_of_its_log(workdir, source):
    write(OLD_HEADERS)
    error = pickle.loads(pickle.dumps(failure(source, include_dirs=["old"])))
    assert codes(error) == ["headers-mismatch"]
    assert str(error).count("the headers of CUDA 11.8") == 1
    assert "11.8" not in error.log


def test_headers_that_were_not_read_explain_nothing(workdir):
    write(OLD_HEADERS)
    error = failure("#define V (", include_dirs=["old"])
    assert error.findings == ()
    assert str(error).endswith(error.log.rstrip())


def test_both_commands_show_the_cause_once(workdir):
    write({**OLD_HEADERS, "k.cu": f"{NEEDS_NEWER}\nint v = V;"})
    arguments = ("k.cu", "-I", "old", "--arch", "sm_90")
    assert run("compile", *arguments, "-o", "k.cubin", status=2).count("[headers-mismatch]") == 1
    assert run("audit", *arguments, status=1).count("[headers-mismatch]") == 1
