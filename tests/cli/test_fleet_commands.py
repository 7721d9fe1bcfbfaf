import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import identity
from identity.cli import main
from tests.cache.fleet import Fleet, files_in
from tests.support import KERNEL, PROJECT, write


@pytest.fixture(autouse=True)
def fleet(workdir, monkeypatch):
    write({"pyproject.toml": PROJECT, "k.cu": "#include <t.h>" + KERNEL, "inc/t.h": "#define V BK"})
    fleet = Fleet(workdir, monkeypatch)
    fleet.new_machine(signs="ci")
    return fleet


def cache(*arguments, status=0):
    result = CliRunner().invoke(main, ["cache", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def origin(arch):
    return identity.compile(Path("k.cu"), arch=arch, include_dirs="inc", options="-DBK=32").origin


def test_what_is_warmed_and_shipped_hits_on_another_machine(fleet):
    output = cache("warm")
    assert "[1/2] k.cu -DBK=32 sm_" in output
    assert output.endswith("\n2 compiled.\n")
    assert cache("warm", "--arch", "sm_86,sm_90").endswith("\n1 cached, 1 compiled.\n")
    assert cache("export", "all.bundle", "--json")["entries"] == 3
    fleet.new_machine(trusts=())
    assert "no key is trusted" in cache("import", "all.bundle", status=2)
    assert "Imported 3 entries" in cache("import", "all.bundle", "--trust", f"{fleet.key()}.pub")
    assert [origin(arch) for arch in ("sm_80", "sm_86", "sm_90")] == ["disk"] * 3
    assert "pass --key" in cache("export", "again.bundle", status=2)


def test_warming_pushes_what_was_cached_before_too(fleet, workdir, monkeypatch):
    origin("sm_80")
    monkeypatch.setenv("IDENTITY_REMOTE", str(workdir / "shared"))
    kernels = cache("warm", "--json")["kernels"]
    assert [(k["origin"], k["shared"]) for k in kernels] == [("memory", True), ("compiled", True)]
    assert len(files_in("shared")) == 2
    fleet.new_machine()
    assert cache("warm").endswith("\n2 fetched.\n")


def test_warming_with_a_new_key_lets_the_old_one_go(fleet, workdir, monkeypatch):
    monkeypatch.setenv("IDENTITY_REMOTE", str(workdir / "shared"))
    cache("warm")
    fleet.new_machine(signs="new", trusts=("ci", "new"))
    assert cache("warm").endswith("\n2 fetched; 2 on the remote.\n")
    fleet.new_machine(trusts=("new",))
    assert origin("sm_80") == "remote"


def test_warming_fails_if_it_cannot_push(workdir, monkeypatch):
    cache("warm")
    monkeypatch.setenv("IDENTITY_REMOTE", str(workdir / "k.cu"))
    assert "it was not pushed" in cache("warm", status=1)
    monkeypatch.setenv("IDENTITY_REMOTE", "bucket/prefix")
    assert "IDENTITY_REMOTE should be" in cache("warm", status=2)


@pytest.mark.parametrize(
    ("source", "reason"),
    [("nonsense", "does not compile"), ("#define V __TIME__[0]" + KERNEL, "cannot be cached")],
)
def test_one_bad_kernel_is_reported_and_does_not_stop_the_others(source, reason):
    bad = '[[tool.identity.kernels]]\nsource = "bad.cu"\narchitectures = ["sm_90"]\n'
    write({"pyproject.toml": bad + PROJECT, "bad.cu": source})
    output = cache("warm", "-j1", status=1)
    assert reason in output
    assert output.endswith("\n2 compiled, 1 failed.\n")


def test_warming_needs_a_list():
    write({"pyproject.toml": ""})
    assert "lists no kernels" in cache("warm", status=2)
