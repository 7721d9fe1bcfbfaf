"""fixtures/header-cases.toml, end to end."""

import contextlib
import json
import os
import tomllib
import warnings
from pathlib import Path

import pytest

import identity
from tests.headers.support import tools, write
from tests.support import KERNEL, REPO, finish, start, value

CASES = tomllib.loads((REPO / "fixtures/header-cases.toml").read_text())["case"]


def folders(compiler, base):
    """Each case for this compiler, while its folder is the working one."""
    for number, case in enumerate(CASES):
        if case.get("only", compiler) == compiler:
            Path(base, str(number)).mkdir(exist_ok=True)
            with contextlib.chdir(Path(base, str(number))):
                yield case


def build(case, compiler):
    given = {key: case[key] for key in ("include_dirs", "options", "headers") if key in case}
    with warnings.catch_warnings(action="ignore", category=identity.IdentityWarning):
        return identity.compile(
            case["source"] + KERNEL, "k.cu", "sm_90", "ptx", compiler=compiler, **given
        )


def link(links):
    for name, target in links.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).unlink(missing_ok=True)
        Path(name).symlink_to(target)


def lay_out(case):
    write(Path(), case.get("files", {}))
    # GCC takes equal files of the same age for one, where #pragma once is concerned.
    for age, name in enumerate(case.get("files", {})):
        os.utime(name, (age, age))
    link(case.get("links", {}))


def change(case):
    for name in case.get("remove", ()):
        os.rmdir(name) if os.path.isdir(name) else os.remove(name)
    times = {name: os.stat(name) for name in case.get("write", {}) if case.get("keep_times")}
    write(Path(), case.get("write", {}))
    for name, status in times.items():
        os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))
    link(case.get("relink", {}))


def values(compiler, base):
    changed = (case for case in folders(compiler, base) if "after" in case)
    return {case["name"]: value(build(case, compiler)) for case in changed}


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_no_case_is_served_stale(compiler, tmp_path, lean_nvcc):
    tools(compiler)
    expected = {}
    for case in folders(compiler, tmp_path):
        lay_out(case)
        first = build(case, compiler)
        if case["expect"] == "volatile":
            assert first.key is None, case["name"]
            assert {finding.code for finding in first.findings} == {"volatile-macro"}, case["name"]
            continue
        again = build(case, compiler)
        assert (first.findings, again.origin) == ((), "memory"), case["name"]
        assert value(again) == case["before"], case["name"]
        change(case)
        expected[case["name"]] = case["after"]

    # The new process goes first. It finds the old entries on disk, as this one will in memory.
    code = "import json, tests.headers.test_cases as t; print(json.dumps(t.values(*sys.argv[1:])))"
    assert json.loads(finish(start(code, compiler, tmp_path))) == expected
    assert values(compiler, tmp_path) == expected
