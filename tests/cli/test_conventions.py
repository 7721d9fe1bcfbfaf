"""What holds for every command: options, names, settings, locales and Ctrl-C."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from identity import signing
from identity.cli import main
from tests.release.test_flags import walk
from tests.support import KERNEL, PROJECT, REPO, start, write

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
ENDLESS = """
template <int N> __device__ __forceinline__ float f(float x) {
    if constexpr (N) return f<N - 1>(sinf(x)) + f<N - 1>(cosf(x)); else return x;
}
__global__ void k(float* x) { *x = f<16>(*x); }
"""
TWO_WAYS = [("--arch", "sm_80", "--arch", "sm_90"), ("--arch", "sm_80, sm_90,sm_80")]


@pytest.fixture(autouse=True)
def project(workdir):
    write({"k.cu": "#define V 1" + KERNEL})


def run(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def program(*arguments, **variables):
    command = [sys.executable, "-m", "identity", *arguments]
    environment = {**os.environ, "PYTHONPATH": f"{REPO}:{os.getenv('PYTHONPATH', REPO)}"}
    done = subprocess.run(command, env=environment | variables, capture_output=True)
    return done.returncode, (done.stdout + done.stderr).decode(errors="replace")


def test_no_option_of_any_command_drops_one_of_two_values():
    refused = [
        run(*name.split(), option.opts[0], "1", option.opts[-1], "2", status=2)
        for name, command in walk(main)
        for option in command.params
        if isinstance(option, click.Option) and not (option.is_flag or option.multiple)
    ]
    assert len(refused) > 30
    assert all("takes one value, but was given '1' and '2'" in output for output in refused)
    assert "only one of --policies and" in run("run", "--policies", "--no-policies", "x", status=2)


def test_one_value_may_be_repeated_and_a_scripts_own_options_are_not_ours():
    twice = ("--kind", "ptx", "--json")
    assert run("compile", "k.cu", "--arch=sm_90", "-oo", *twice, *twice)["kind"] == "ptx"
    assert "no.py cannot be run" in run("run", "-o", "a", "no.py", "-o", "b", status=2)


@pytest.mark.parametrize("targets", TWO_WAYS)
def test_targets_mean_the_same_in_every_command(targets):
    write({"pyproject.toml": '[[tool.identity.kernels]]\nsource = "k.cu"'})
    both = ["sm_80", "sm_90"]
    assert [one["arch"] for one in run("cache", "warm", *targets, "--json")["kernels"]] == both
    for source in ["k.cu"], []:
        assert [s["arch"] for s in run("audit", *source, *targets, "--json")["sources"]] == both
    explained = run("cache", "explain", "k.cu", *targets, "--json")["targets"]
    assert {arch: answer["hit"] for arch, answer in explained.items()} == dict.fromkeys(both, True)
    signing.generate(Path("key"))
    assert run("cache", "export", "b", "--key", "key", *targets, "--json")["entries"] == 2
    assert "a cubin has one target" in run("compile", "k.cu", *targets, "-o", "o", status=2)


def test_any_of_several_keys_may_have_signed_and_a_files_name_may_hold_a_comma():
    for name in "old", "new", "a,b":
        signing.generate(Path(name))
    run("audit", "--sign", "old", "-o", "r.json")
    for keys in ["new.pub,old.pub"], ["old.pub", "--key", "a,b.pub"]:
        assert "is signed by old.pub" in run("verify", "r.json", "--key", *keys)
    refusal = run("verify", "r.json", "--key", "new.pub", "--key", "a,b.pub", status=1)
    assert re.search(r"not signed by the key \w{16} or \w{16},", refusal)


def test_a_comma_in_a_macro_is_part_of_its_value():
    write({"k.cu": "__device__ int shape[] = {SHAPE};"})
    run("compile", "k.cu", "--arch", "sm_90", "--kind", "ptx", "-D", "SHAPE=1,2", "-o", "o")
    assert "shape[8] = {1, 0, 0, 0, 2" in Path("o").read_text()


@pytest.mark.parametrize(
    ("command", "text", "status"),
    [
        ("cache explain", "", 0),
        ("compile -o o", "__global__ void k() { int unused; }", 0),
        ("compile -o o", "__device__ char t[] = __TIME__;", 0),
        ("compile -o o", "wrong", 2),
        ("audit", "wrong", 1),
        ("compile -o o other.cu", "", 2),
    ],
)
@pytest.mark.filterwarnings("always::identity.IdentityWarning")
def test_a_name_starts_no_line(command, text, status, monkeypatch):
    write({"k\nFAKE.cu": text})
    monkeypatch.setattr(sys, "argv", [*command.split(), "k\nFAKE.cu", "--arch", "sm_90"])
    output = run(*sys.argv, status=status)
    assert "k\\nFAKE.cu" in output and not re.search(r"\n\s*FAKE", output)


def test_a_huge_setting_stands_for_no_limit(monkeypatch):
    for name in "COMPILE_TIMEOUT", "LOCK_TIMEOUT", "REBUILD_TIMEOUT", "CACHE_SIZE", "MEMORY_SIZE":
        monkeypatch.setenv(f"IDENTITY_{name}", 400 * "9")
    assert "compiled" in run("compile", "k.cu", "--arch", "sm_90", "-o", "o")
    assert run("cache", "stats", "--json")["cap"] == 1 << 62


@pytest.mark.parametrize("command", ["audit", "run k.cu", "compile k.cu -o o", "cache warm"])
def test_a_bad_setting_is_refused_before_it_is_needed(command, monkeypatch):
    monkeypatch.setattr(os, "execve", pytest.fail)
    monkeypatch.setenv("IDENTITY_CACHE_SIZE", "10Gi")
    monkeypatch.setenv("IDENTITY_COMPILE_TIMEOUT", "30m")
    assert "IDENTITY_COMPILE_TIMEOUT is '30m'" in run(*command.split(), status=2)
    assert run("cache", "stats", "--json")["cap"] == 10 << 30


def test_explain_takes_one_source_and_points_to_the_flags_that_the_project_lists():
    assert "Give one SOURCE" in run("cache", "explain", "k.cu", "k.cu", status=2)
    write({"pyproject.toml": PROJECT})
    hint = "pyproject.toml lists it with: -I inc --option=-DBK=32"
    assert hint in run("cache", "explain", "k.cu", "--arch", "sm_90").replace(f"{Path.cwd()}/", "")
    assert "lists it" not in run("cache", "explain", "k.cu", "--arch", "sm_90", "-DBK=8")


def test_a_name_that_the_locale_lacks_gives_a_result_or_says_what_to_set():
    write({"中.cu": '#include "中.h"' + KERNEL, "中.h": "#define V 1"})
    build = ("compile", "中.cu", "--arch", "sm_90", "-o", "中")
    status, output = program(*build, PYTHONIOENCODING="latin-1")
    assert (status, output[:13]) == (0, "\\u4e2d: cubin")
    # The entry that the other locale has stored names its header in a way that this one cannot.
    write({"k.cu": '#include "中.h"' + KERNEL})
    run("compile", "k.cu", *build[2:])
    assert program("compile", "k.cu", *build[2:], **ASCII)[0] == 0
    write({"中.h": "wrong"})
    status, output = program(*build, **ASCII)
    assert status == 2 and "does not compile" in output
    write({"pyproject.toml": '[[tool.identity.kernels]]\nsource = "中.cu"'})
    status, output = program("cache", "warm", "--arch", "sm_90", **ASCII)
    assert status == 2 and "set PYTHONUTF8=1" in output


def test_ctrl_c_exits_with_130(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(signing, "generate", interrupt)
    assert run("keygen", status=130).strip() == "Interrupted."


@pytest.mark.parametrize("command", ["cache warm", "audit"])
def test_ctrl_c_does_not_wait_for_the_compiles_of_other_threads(command, store_dir):
    write({"k.cu": ENDLESS, "pyproject.toml": '[[tool.identity.kernels]]\nsource = "k.cu"'})
    # A job that a shell starts in the background inherits SIGINT as ignored.
    code = """
        import signal, identity.__main__
        signal.signal(signal.SIGINT, signal.default_int_handler)
        identity.__main__.main()
    """
    process = start(code, *command.split(), "--arch", "sm_90")
    try:
        while process.poll() is None and not any(store_dir.glob("*.lock")):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    finally:
        process.kill()


def test_the_help_lists_every_command_under_a_task():
    tasks = run("--help").partition("Show this message and exit.")[2]
    assert sorted(re.findall(r"^  (\w+)", tasks, re.MULTILINE)) == main.list_commands(None)
    assert len(re.findall(r"^\w.*:$", tasks, re.MULTILINE)) > 3 and "..." not in tasks
