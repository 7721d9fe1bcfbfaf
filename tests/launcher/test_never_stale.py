"""After each change, the launcher gives what it gives with no cache."""

import os
import shutil
import threading
from pathlib import Path

import pytest

from identity.cache.compiling import building
from identity.toolchain.nvcc import Nvcc
from tests.launcher.support import LEAN, TWO_TARGETS, WRAP, made, nvcc, run, script, stats, wrap
from tests.support import let_files_settle, write

SOURCE = """#include <v.h>
#if !defined(__CUDA_ARCH__)
#include "host.h"
int f() { return HOST + V + MORE; }
#elif __CUDA_ARCH__ == 900
#include "hopper.h"
#else
#define HOPPER 0
#endif
#if __has_include("probed.h")
int probed = 1;
#endif
#ifdef __CUDA_ARCH__
__device__ int g = HOPPER;
#else
__device__ int g = 0;
#endif
"""
FILES = {
    "k.cu": SOURCE,
    "second/v.h": "#define V 1",
    "first/other.h": "",
    "host.h": "#define HOST 1",
    "hopper.h": "#define HOPPER 1",
    "options": '-Ifirst\r\n-isystem "second" -optf more',
    "more": "-DMORE=1",
}
COMMAND = "-c", "k.cu", "--options-file", "options", *TWO_TARGETS
CHANGES = [
    {"host.h": "#define HOST 2"},
    {"hopper.h": "#define HOPPER 2"},
    {"second/v.h": "#define V 2"},
    {"first/v.h": "#define V 3"},
    {"probed.h": ""},
    {"more": "-DMORE=2"},
    # Only nvcc's generated code includes this.
    {"first/fatbinary_section.h": "#include_next <fatbinary_section.h>\nint extra = 1;"},
]


@pytest.fixture(autouse=True)
def sources():
    write(FILES)


@pytest.mark.parametrize("host", ["g++", "clang++"])
def test_every_pass_is_in_the_manifest(host):
    if not shutil.which(host):
        pytest.skip(f"needs {host}")
    results = [made(*COMMAND, "-ccbin", host)]
    for change in CHANGES if host == "g++" else CHANGES[3:5]:
        write(change)
        results.append(made(*COMMAND, "-ccbin", host))
    assert len({data for data, _ in results}) == len(results)
    assert made(*COMMAND, "-ccbin", host) == (results[-1][0], True)
    assert made(*COMMAND, "-ccbin", host, IDENTITY_NO_CACHE="1")[0] == results[-1][0]


def test_variables_are_in_the_key_and_threads_are_not():
    first, _ = made(*COMMAND)
    assert made(*COMMAND, "--threads", "2") == (first, True)
    assert made(*COMMAND, "-t2", IDENTITY_NO_CACHE="1")[0] == first
    assert made(*COMMAND, NVCC_APPEND_FLAGS="-Df=other")[0] != first


def test_an_assembler_that_appears_or_changes_is_noticed():
    path = f"{os.path.abspath('bin')}:{os.environ['PATH']}"
    results = [made(*COMMAND, PATH=path)[0]]
    for number in 1, 2:
        script("bin/as", f'exec {shutil.which("as")} --defsym mark={number} "$@"')
        let_files_settle()
        results.append(made(*COMMAND, PATH=path)[0])
    assert len(set(results)) == 3


def test_a_wrapper_gets_the_callers_variables_and_is_asked_what_it_does_with_them():
    host = script("bin/g++", f'exec {shutil.which("g++")} $SITE_FLAGS "$@"')
    results = [made(*COMMAND, "-ccbin", host, SITE_FLAGS=flag) for flag in ("-O0", "-O2", "-O0")]
    assert [is_hit for _, is_hit in results] == [False, False, True]
    assert results[0][0] == results[2][0] != results[1][0]


def test_a_file_that_the_assembler_reads_is_not_cached():
    write({"k.cu": 'asm(".data; .incbin " "\\"blob\\"");', "blob": "the first text"})
    wrap(*LEAN, "-c", "k.cu")
    assert b"the first text" in Path("k.o").read_bytes()
    assert (stats().entries, stats().uncached) == (0, {"unbounded-source": 1})


def compiles(monkeypatch, meanwhile):
    """The artifact of a command while `meanwhile` disturbs each run of nvcc, and their number."""
    from identity import compile

    real, runs = Nvcc.compile, []
    analysed = threading.Event()

    def analyse(*arguments, real=building._analyse):
        try:
            return real(*arguments)
        finally:
            analysed.set()

    def disturbed(self, job):
        analysed.wait()
        runs.append(job)
        return meanwhile(lambda: real(self, job))

    monkeypatch.setattr(building, "_analyse", analyse)
    monkeypatch.setattr(Nvcc, "compile", disturbed)
    arguments = {"kind": "object", "compiler": "nvcc", "options": [*LEAN, "-optf", "options"]}
    return compile(Path("k.cu"), arch="sm_80", **arguments), len(runs)


def test_outputs_that_appear_beside_the_source_cost_no_second_compile(monkeypatch):
    def build(compile):
        write({"other.o": "", "first/other.o": "", "second/other.o": ""})
        return compile()

    artifact, runs = compiles(monkeypatch, build)
    assert (artifact.findings, runs) == ((), 1)


@pytest.mark.parametrize("header", ["first/v.h", "probed.h"])
def test_a_header_that_comes_and_goes_is_not_cached(header, monkeypatch):
    def flicker(compile):
        write({header: "#define V 9"})
        try:
            return compile()
        finally:
            os.remove(header)

    with pytest.warns(match="changed-during-compile"):
        assert compiles(monkeypatch, flicker)[0].key is None


def test_explain_takes_the_command():
    made(*COMMAND)
    explain = [*WRAP[:-1], "cache", "explain", "--", nvcc(), *LEAN, *COMMAND]
    assert run(*explain).stdout.startswith(b"k.cu hits")
    write(CHANGES[1])
    assert b"hopper.h changed" in run(*explain).stdout
    assert b"hopper.h changed" in wrap(*LEAN, *COMMAND, IDENTITY_FAIL_ON_MISS="1", status=1).stderr
    assert b"left to nvcc: the option -keep" in run(*explain, "-keep").stdout
