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
from tests.headers.support import codes, tools, write
from tests.support import KERNEL, build, value

ANONYMOUS = "namespace { __device__ int g; }\n#define V g++"


@pytest.fixture(autouse=True)
def nvcc(workdir, tmp_path_factory, monkeypatch):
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
    [("cubin", ["-G"], b"\x7fELF"), ("ptx", [], b"//"), ("fatbin", [], b"\x50\xed\x55\xba")],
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


def test_a_copy_of_a_once_only_header_is_refused_as_gcc_goes_by_its_age(workdir):
    write(workdir, dict.fromkeys(["a.h", "b.h"], "#pragma once\nint f();"))
    assert codes('#include "a.h"\n#include "b.h"', "nvcc") == ["unbounded-source"]


def test_a_compile_error_shows_the_log_under_the_sources_name():
    with pytest.raises(identity.CompileError, match=r'\nkernel\.cu\(2\): error.*"V" is undefined'):
        build("", compiler="nvcc")
    assert os.listdir(tempfile.tempdir) == []


@pytest.mark.parametrize(
    "arguments",
    [
        {"options": ["-DV=$(touch ran)"]},
        {"options": ["-Xptxas", "-v; touch ran"]},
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
