import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import identity
from identity.errors import InputError, ToolchainError
from identity.toolchain.nvcc import analysis
from tests.headers.support import codes, job_of, tools, write
from tests.support import KERNEL, build, value

FATBIN = b"\x50\xed\x55\xba"
ANONYMOUS = "namespace { __device__ int g; }\n#define V g++"


@pytest.fixture(autouse=True)
def nvcc(workdir, tmp_path_factory, monkeypatch, lean_nvcc):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("tmp")))
    return tools("nvcc")


def path_of(nvcc, name):
    return next(part.path for part in nvcc.compiler.parts if part.name == name)


def wrap(nvcc, monkeypatch, script):
    """Stand a script before nvcc. `script` runs in place of a compile, but not of a question."""
    questions = f'case "$*" in *-dryrun|--*) exec "{path_of(nvcc, "nvcc")}" "$@";; esac'
    Path("nvcc").write_text(f"#!/bin/sh\n{questions}\n{script}")
    os.chmod("nvcc", 0o755)
    monkeypatch.setenv("IDENTITY_NVCC", os.path.abspath("nvcc"))


@pytest.mark.parametrize(
    ("kind", "options", "start"),
    [
        ("cubin", ["-G"], b"\x7fELF"),
        ("ptx", [], b"//"),
        ("fatbin", [], FATBIN),
        ("fatbin", ["-lineinfo", "-gencode=arch=compute_80,code=sm_80", "--threads=2"], FATBIN),
    ],
)
def test_a_hit_is_what_a_fresh_compile_gives(kind, options, start, monkeypatch):
    arguments = {
        "compiler": "nvcc",
        "kind": kind,
        "options": options,
        "headers": {"a.h": ANONYMOUS},
    }
    first, hit = (build("#include <a.h>", **arguments) for _ in range(2))
    monkeypatch.setenv("IDENTITY_NO_CACHE", "1")
    fresh = build("#include <a.h>", **arguments)
    assert (first.findings, hit.origin, fresh.origin) == ((), "memory", "compiled")
    assert hit.data == fresh.data
    assert hit.data.lstrip().startswith(start)
    assert os.listdir() == os.listdir(tempfile.tempdir) == []


def test_a_file_compiles_as_it_does_on_the_command_line(nvcc, workdir):
    files = {"my src/k.cu": '\ufeff#include "../lib/a.h"\r\n' + KERNEL, "lib/a.h": '#include "v.h"'}
    write(workdir, files | {"my src/v.h": "#define V 9", "my inc/v.h": "#define V 1"})
    command = [path_of(nvcc, "nvcc"), "-ptx", "-arch=sm_90", "-Imy inc", "my src/k.cu"]
    subprocess.run(command, check=True)
    artifact = identity.compile(
        Path("my src/k.cu"), None, "sm_90", "ptx", ["my inc"], compiler="nvcc"
    )
    assert (artifact.data, artifact.findings) == (Path("k.ptx").read_bytes(), ())


def test_the_options_of_an_ordinary_build_are_cached(workdir):
    write(workdir, {"copy (2)/v.h": "#define V W"})
    options = """
        -gencode arch=compute_90,code=sm_90 --compiler-options '-fPIC' -Xcompiler -fopenmp,-DW=7
        -Xcudafe --diag_suppress=177 --expt-relaxed-constexpr -O3 -std=c++20 -x cu -t4 -L/lib
    """.split()  # noqa: SIM905
    artifact = build("", compiler="nvcc", options=[*options, "-include", "copy (2)/v.h"])
    assert (value(artifact), artifact.findings) == (7, ())


def test_the_headers_of_every_target_of_a_fatbin_are_tracked(workdir):
    write(workdir, {"800.h": "#define V 1", "900.h": "#define V 1"})
    source = '#if __CUDA_ARCH__ == 800\n#include "800.h"\n#else\n#include "900.h"\n#endif'
    options = ["-gencode=arch=compute_80,code=sm_80", "--threads=2", "-Xfatbin", "-compress-all"]
    keys = set()
    for edit in ({}, {"800.h": "#define V 2"}, {"900.h": "#define V 2"}):
        write(workdir, edit)
        keys.add(build(source, compiler="nvcc", kind="fatbin", options=options).key)
    assert len(keys - {None}) == 3


def test_what_it_read_is_listed_whatever_the_names_of_the_folders(nvcc, workdir, monkeypatch):
    write(workdir, {"à #1/v.h": "", "my tmp/mine": ""})
    monkeypatch.setattr(tempfile, "tempdir", str(workdir / "my tmp"))
    assert "à #1/v.h" in nvcc.compile(job_of("#include <v.h>", "nvcc", include_dirs=["à #1"])).read
    assert (sorted(os.listdir()), os.listdir("my tmp")) == (["my tmp", "à #1"], ["mine"])


def test_the_nvcc_behind_a_wrapper_is_in_the_identity(nvcc, monkeypatch):
    wrap(nvcc, monkeypatch, "")
    hashes = [{part.sha256 for part in tool.compiler.parts} for tool in (nvcc, tools("nvcc"))]
    assert hashes[0] < hashes[1]


def test_the_identity_has_every_program_that_runs(nvcc):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    Path("k.cu").touch()
    command = [path_of(nvcc, "nvcc"), "-fatbin", "-arch=sm_90", "k.cu"]
    subprocess.run(["strace", "-fz", "-etrace=execve", "-olog", *command], check=True)
    ran = set(map(os.path.realpath, re.findall(r'execve\("([^"]*)"', Path("log").read_text())))
    known = {os.path.realpath(part.path) for part in nvcc.compiler.parts}
    assert ran - known == {os.path.realpath("/bin/sh")}


def test_the_variables_that_it_reads_are_in_the_key(workdir, monkeypatch):
    write(workdir, {"one/v.h": "#define V W + 1", "two/v.h": "#define V W + 2"})
    values = []
    for flags, folder in [("-DW=10", "one"), ("-DW=20", "one"), ("-DW=20", "two")]:
        monkeypatch.setenv("NVCC_APPEND_FLAGS", flags)
        monkeypatch.setenv("CPATH", folder)
        values.append(value(build("#include <v.h>", compiler="nvcc")))
    write(workdir, {"two/v.h": "#define V W + 3"})
    assert [*values, value(build("#include <v.h>", compiler="nvcc"))] == [11, 21, 22, 23]
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", "--source-in-ptx")
    assert codes("", "nvcc") == ["untracked-option"]


def test_a_host_compiler_that_is_replaced_changes_the_identity(nvcc, workdir, monkeypatch):
    host = workdir / "g++"
    host.write_text(f'#!/bin/sh\nexec {path_of(nvcc, "host compiler")} "$@"\n')
    host.chmod(0o755)
    monkeypatch.setenv("NVCC_CCBIN", str(host))
    first = tools("nvcc").compiler
    host.write_text(host.read_text() + "# a new release\n")
    assert len({compiler.parts for compiler in (nvcc.compiler, first, tools("nvcc").compiler)}) == 3


@pytest.mark.parametrize(
    ("text", "between", "expected"),
    [
        ("struct A {};", "", ["unbounded-source"]),
        ("#undef A", "", ["unbounded-source"]),
        ("namespace a::b {\nstruct A;\nusing B = A*;\n}", "", []),
        ("using B = int;", "namespace inner {", ["unbounded-source"]),
        ("using B = int;", "#define B C", ["unbounded-source"]),
    ],
)
def test_a_copy_of_a_once_only_header_must_mean_the_same_whether_gcc_skips_it_or_not(
    text, between, expected, workdir
):
    write(workdir, dict.fromkeys(["a.h", "b.h"], f"#pragma once\n{text}"))
    assert codes(f'#include "a.h"\n{between}\n#include "b.h"', "nvcc") == expected


def test_a_compile_error_shows_the_log_under_the_sources_name():
    with pytest.raises(identity.CompileError, match=r'\nkernel\.cu\(2\): error.*"V" is undefined'):
        build("", compiler="nvcc")
    assert os.listdir(tempfile.tempdir) == []


def test_an_error_that_comes_before_the_analysis_ends_leaves_no_files(monkeypatch):
    search = analysis._search
    monkeypatch.setattr(analysis, "_search", lambda *given: time.sleep(2) or search(*given))
    with pytest.raises(identity.CompileError, match="stop"):
        build("#error stop", compiler="nvcc")
    assert os.listdir(tempfile.tempdir) == []


def test_a_source_that_ptxas_rejects_is_a_compile_error():
    with pytest.raises(identity.CompileError, match=r"ptxas.*nonsense"):
        build('#define V [] { asm("nonsense;"); return 1; }()', compiler="nvcc", kind="cubin")
    assert os.listdir(tempfile.tempdir) == []


@pytest.mark.parametrize(
    "arguments",
    [
        {"options": ["-DV=$(touch ran)"]},
        {"options": ["-Xptxas", "-v; touch ran"]},
        {"options": ["-Xcompiler", "-DA; touch ran"]},
        {"options": ["-include", "$(touch ran)"]},
        {"include_dirs": ["`touch ran`"]},
        {"name": '"; touch ran; ".cu'},
    ],
)
def test_no_text_reaches_a_shell(arguments):
    with pytest.raises(InputError, match="to a shell"):
        build(compiler="nvcc", **arguments)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo last words; kill -SEGV $$", "crashed: Segmentation fault"),
        ("echo last words; exit 139", "failed with status 139"),
        ("echo last words", "wrote nothing"),
        ("echo last words; sleep 600 & echo $! > child; wait", "was stopped after 2 s"),
    ],
)
def test_a_tool_that_fails_gives_its_command_output_and_input(script, message, nvcc, monkeypatch):
    wrap(nvcc, monkeypatch, script)
    monkeypatch.setenv("IDENTITY_COMPILE_TIMEOUT", "2")
    with pytest.raises(ToolchainError, match=rf"{message}.*\n\$ .*-ptx.*\nlast words") as info:
        build(compiler="nvcc")
    kept = Path(str(info.value).rpartition("kept as ")[2])
    assert kept.read_text() == "#define V 1" + KERNEL
    if Path("child").exists():
        with contextlib.suppress(psutil.NoSuchProcess):
            child, deadline = psutil.Process(int(Path("child").read_text())), time.monotonic() + 20
            while child.status() != "zombie":
                assert time.monotonic() < deadline, "what the tool started outlived it"
                time.sleep(0.05)


def test_an_old_nvcc_is_refused_with_both_versions(monkeypatch):
    Path("nvcc").write_text("#!/bin/sh\necho Cuda compilation tools, release 11.8, V11.8.89")
    os.chmod("nvcc", 0o755)
    monkeypatch.setenv("IDENTITY_NVCC", "nvcc")
    with pytest.raises(ToolchainError, match=r"(?s)12\.9 or later.*--version.*11\.8\.89"):
        build(compiler="nvcc")


def test_a_miss_under_another_compiler_blames_no_header(monkeypatch):
    Path("v.h").write_text("#define V 1")
    build('#include "v.h"', compiler="nvcc")
    Path("v.h").write_text("#define V 2")
    monkeypatch.setenv("IDENTITY_FAIL_ON_MISS", "1")
    with pytest.raises(identity.CacheMissError, match=r"compiler nvcc -> nvrtc$"):
        build('#include "v.h"')


@pytest.mark.parametrize(
    ("wrapped", "variable"), [("host compiler", "NVCC_CCBIN"), ("nvcc", "IDENTITY_NVCC")]
)
def test_the_flags_that_a_wrapper_reads_from_a_file_are_in_the_key(
    wrapped, variable, nvcc, workdir, monkeypatch
):
    wrapper = workdir / ("g++" if variable == "NVCC_CCBIN" else "nvcc")
    wrapper.write_text(f'#!/bin/sh\nexec {path_of(nvcc, wrapped)} $(cat {workdir}/flags) "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv(variable, str(wrapper))
    results = []
    for edit in (
        {"flags": "-DW=10 -include v.h", "v.h": "#define V W + 1"},
        {"flags": "-DW=20 -include v.h"},
        {"v.h": "#define V W + 2"},
        {},
    ):
        write(workdir, edit)
        artifact = build("", compiler="nvcc")
        results.append((value(artifact), artifact.origin))
    assert results == [(11, "compiled"), (21, "compiled"), (22, "compiled"), (22, "memory")]


def test_an_include_option_is_a_list(workdir):
    write(workdir, {"b/v.h": "#define V 2"})
    assert value(build("#include <v.h>", compiler="nvcc", options=["-Ia,b"])) == 2


def test_a_header_that_the_analyser_missed_is_caught_by_the_compilers_list(workdir, monkeypatch):
    write(workdir, {"v.h": "#define V 1"})
    real = analysis.analyse
    monkeypatch.setattr(
        analysis, "analyse", lambda a, b, job, *rest: real(a, b, job._replace(source=b""), *rest)
    )
    with pytest.warns(identity.IdentityWarning, match="v.h: .*manifest-incomplete"):
        assert build('#include "v.h"', compiler="nvcc").key is None
