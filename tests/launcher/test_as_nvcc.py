"""What a build tool sees of the launcher is what it would see of nvcc."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from identity.launcher.command import Declined, Reason, check, read
from tests.launcher.support import (
    LEAN,
    TWO_TARGETS,
    WRAP,
    environment,
    nvcc,
    run,
    script,
    stats,
    wrap,
)
from tests.support import REPO, write

SOURCE = """#include "my inc/a#$.h"
#include <system.h>
#ifdef __CUDA_ARCH__
#include "device.h"
#else
#include "./host.h"
#endif
__global__ void k(int* o) { int unused; *o = 1; }
int f(int ignored) { return 1; }
"""
needs_clang = pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")


@pytest.fixture(autouse=True)
def sources():
    headers = "my inc/a#$.h", "sys/inner.h", "src/device.h", "src/host.h", "out/other"
    write({"src/k.cu": SOURCE, "sys/system.h": '#include "inner.h"', **dict.fromkeys(headers, "")})


def seen(command, **variables):
    """Its status, what it printed, and the files that it left, with the text of those for make."""
    before = set(Path().rglob("*"))
    done, left = run(*command, status=None, **variables), {}
    for path in set(Path().rglob("*")) - before:
        lines = path.read_text().splitlines() if path.suffix == ".d" else []
        # GCC resolves the links of some system headers, and we do so for a few more.
        left[path] = oct(path.stat().st_mode), [real_if_absolute(line) for line in lines]
        path.unlink()
    return done.returncode, done.stdout, done.stderr, left


def real_if_absolute(line):
    return os.path.realpath(line.strip()) if line.strip().startswith("/") else line


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "-MD", "-Xcompiler", "-Wall,-Wextra", *TWO_TARGETS],
        ["--compile", "-MMD", "-MP", "--output-file=out/k.cu.o", "--threads", "2"],
        ["-dc", "-o", "out/k.o", "--generate-dependencies-with-compile", "-MF", "rules.d"],
        ["-cubin", "-c", "-MD", "-MT", "a target", "--dependency-output=out/k.d"],
        ["-ptx", "--generate-nonsystem-dependencies-with-compile"],
        ["-fatbin", *TWO_TARGETS, "-o", "out/k"],
        pytest.param(["-c", "-MD", "-ccbin", "clang++", "-Xcompiler=-Wall"], marks=needs_clang),
    ],
    ids=" ".join,
)
def test_a_miss_and_a_hit_leave_and_print_what_nvcc_does(arguments):
    command = [nvcc(), *LEAN, "./src/k.cu", "-I.", "-isystem", "sys", *arguments]
    expected = seen(command, LC_ALL="C.UTF-8")
    assert (expected[0], b'"unused"' in expected[2]) == (0, True)
    assert [seen([*WRAP, *command], LC_ALL="C.UTF-8") for _ in range(2)] == [expected] * 2
    assert (stats().misses, stats().hits["disk"], stats().uncached) == (1, 1, {})


def test_a_hit_follows_the_callers_locale_and_dependency_options():
    command = [nvcc(), *LEAN, "-c", "src/k.cu", "-I.", "-isystem", "sys", "-Xcompiler=-Wall,-W"]
    assert "\u2018ignored\u2019".encode() in run(*WRAP, *command, LC_ALL="C.UTF-8").stderr
    command += ["-MMD", "-o", "other.o"]
    assert seen([*WRAP, *command], LC_ALL="C") == seen(command, LC_ALL="C")
    assert stats().misses == 1


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--version"], "not-a-compile"),
        (["-c", "src/k.cu", "--no-such-option"], "untracked-option"),
        (["-c", *LEAN, "src/k.cu", "-MD"], "compile-failed"),
        (["-ptx", *LEAN, "src/k.cu", "-I.", "-Isys", "-DHOME=$HOME"], "shell-syntax"),
    ],
)
def test_anything_else_is_nvccs_own_and_is_counted(arguments, reason):
    assert seen([*WRAP, nvcc(), *arguments]) == seen([nvcc(), *arguments])
    assert stats().uncached == {reason: 1}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("a.o b.o -o app", "link"),
        ("src/k.cu -o app", "link"),
        ("-dlink a.o", "link"),
        ("-M src/k.cu", "not-a-compile"),
        ("-c src/k.cu -dryrun", "not-a-compile"),
        ("-c src/host.h", "not-cuda"),
        ("-c -x c++ src/k.cu", "not-cuda"),
        ("-c src/k.cu b.cu", "several-sources"),
        ("-c src/k.cu b.o", "several-sources"),
        ("-c src/k.cu -keep-dir out", "untracked-option"),
        ("-c src/k.cu -arch=native", "untracked-option"),
        ("-c src/k.cu -Xcompiler -march=native", "untracked-option"),
        ("-c src/k.cu -Xcompiler -gsplit-dwarf", "untracked-option"),
        ("-c src/k.cu -Xcompiler -fprofile-use", "untracked-option"),
        ("-c src/k.cu -fPIC", "untracked-option"),
        ("-c src/k.cu -ltoir", "not-a-compile"),
        ("-c src/k.cu -lib", "untracked-option"),
        ("-c src/k.cu -v", "untracked-option"),
        ("-c src/k.cu -MF k.d", "untracked-option"),
        ("-c src/k.cu -o a -o b", "untracked-option"),
        ("-c src/k.cu -o", "untracked-option"),
        ("-ptx -cubin src/k.cu", "untracked-option"),
        ("-c src/k.cu -optf missing", "untracked-option"),
        ("-c src/k.cu -o /dev/null", "unusual-output"),
        ("-c src/k.cu -o missing/k.o", "unusual-output"),
        ("-c src/k.cu -o src/k.cu", "unusual-output"),
        ("-c missing.cu", "compile-failed"),
        ("-c src/k.cu PTXAS_FLAGS=-O0", "untracked-variable"),
        ("-c src/k.cu NVCC_APPEND_FLAGS=-MD", "untracked-option"),
        ("-c src/k.cu -forward-unknown-to-host-compiler -fPIC -Wall -pthread -lcuda -t4", None),
        ("-x cu -c src/host.h -Xcompiler='-fPIC' -O 3 -Werror all-warnings -Iout", None),
    ],
)
def test_why_a_command_is_left_to_nvcc(arguments, reason):
    words = arguments.split()
    variables = dict([words.pop().split("=")] if "FLAGS=" in words[-1] else [])
    try:
        check(*read(["nvcc", *words]), variables)
        assert reason is None
    except Declined as declined:
        assert declined.reason == reason


def test_every_reason_is_in_the_manual():
    page = (REPO / "docs/wrap.md").read_text()
    assert [reason for reason in Reason if f"`{reason}`" not in page] == []


def test_a_program_that_takes_over_gets_the_variables_and_signals_that_we_got():
    shown = script("shown", "env; grep SigIgn /proc/self/status; exit 7")
    plain = {"LC_ALL": "", "LC_CTYPE": "", "LANG": "C"}  # Python would set LC_CTYPE here.
    assert seen([*WRAP, shown, "--version"], **plain) == seen([shown, "--version"], **plain)
    assert b"nothing cannot be run" in run(*WRAP, "nothing", "-c", "src/k.cu", status=127).stderr


@pytest.mark.parametrize(
    "setting", [{"IDENTITY_BASE_DIR": "relative"}, {"IDENTITY_CACHE_DIR": "/dev/null/store"}]
)
def test_a_fault_of_ours_does_not_fail_the_build(setting):
    done = wrap(*LEAN, "-w", "-ptx", "src/k.cu", "-I.", "-Isys", **setting)
    assert done.stderr.startswith(b"identity: ") and done.stderr.count(b"\n") == 1
    assert ".entry" in Path("k.ptx").read_text()


def test_a_broken_install_does_not_fail_the_build():
    write({"broken/msgpack.py": "raise ImportError('half installed')"})
    done = wrap("--version", PYTHONPATH=f"broken:{REPO}")
    assert b"half installed" in done.stderr and b"release" in done.stdout


def test_what_cannot_be_cached_compiles_quietly_unless_that_is_to_be_an_error():
    write({"k.cu": "__device__ char built[] = __DATE__;"})
    assert wrap(*LEAN, "-ptx", "k.cu", "-MD", SOURCE_DATE_EPOCH="0").stderr == b""
    assert ", ".join(map(str, b"1970")) in Path("k.ptx").read_text()
    assert "lean.h" in Path("k.d").read_text()
    assert stats().uncached == {"volatile-macro": 1}
    assert b"__DATE__" in wrap(*LEAN, "-ptx", "k.cu", IDENTITY_STRICT="1", status=1).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_compiler_and_leaves_nothing(number, tmp_path_factory):
    ask = f'case "$*" in *-dryrun|--*) exec "{nvcc()}" "$@";; esac'
    slow = script("bin/nvcc", f"{ask}\ntrap 'echo > told; exit 1' TERM INT\necho > began; sleep 60")
    temporary = tmp_path_factory.mktemp("tmp")
    command = [*WRAP, slow, "-c", *LEAN, "src/k.cu", "-MD"]
    with subprocess.Popen(command, env=environment(TMPDIR=str(temporary))) as launcher:
        while not os.path.exists("began") and launcher.poll() is None:
            time.sleep(0.01)
        started = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(number)
        assert launcher.wait(30) == -number
    running = psutil.wait_procs(started, timeout=0)[1]
    assert [child for child in running if child.status() != psutil.STATUS_ZOMBIE] == []
    assert sorted(os.listdir()) == ["began", "bin", "my inc", "out", "src", "sys", "told"]
    assert os.listdir(temporary) == []


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_hit_starts_no_program_even_behind_a_script_that_forwards():
    write({"k.cu": "int f() { return 1; }"})
    command = [*WRAP, script("bin/nvcc", f'exec {nvcc()} "$@"'), *LEAN, "-c", "k.cu", "-MD"]
    run(*command)
    run("strace", "-f", "-e", "trace=execve", "-o", "log", *command)
    assert Path("log").read_text().count("execve(") == 1


def test_one_executable_stands_for_the_nvcc_that_compile_would_use():
    write({"k.cu": "int f() { return 1; }"})
    command = sys.executable, "-c", "from identity.launcher import as_nvcc; as_nvcc()"
    program = script("identity-nvcc", f'exec {subprocess.list2cmdline(command)} "$@"')
    assert run(program, "--version").stdout == run(nvcc(), "--version").stdout
    run(program, *LEAN, "-c", "k.cu")
    wrap(*LEAN, "-c", "k.cu")
    assert (stats().misses, stats().hits["disk"]) == (1, 1)
