"""A key is tied to a place exactly when a path reaches the output."""

import os
import shutil
from pathlib import Path

import pytest

import identity
from identity.errors import InputError
from tests.headers.support import tools
from tests.support import KERNEL, build, forget, write

pytestmark = pytest.mark.usefixtures("workdir")

PLAIN = "__device__ __noinline__ int f() { return clock(); }"
ASSERT = "__device__ int f() { assert(clock()); return 1; }"
HASH = """
constexpr __device__ unsigned fnv(const char* s) { return *s ? fnv(s + 1) * 31 + *s : 1; }
#define SITE fnv(__FILE__)
__device__ int f() { constexpr unsigned id = SITE; return id % 1000; }"""
HOST = 'void check() { puts(__FILE__); puts("in " __FILE__); assert(rand()); }\n' + PLAIN
LIBC = "#ifdef __NVCC__\n#include <assert.h>\n#include <stdio.h>\n#endif\n"


def checkouts(header):
    write({"here/k.cu": f"{LIBC}#include <f.h>\n#define V f(){KERNEL}", "here/inc/f.h": header})
    shutil.copytree("here", "else/where")  # This keeps the times, which old compilers embed.


def at(place, **keywords):
    folder = Path(place).absolute() if keywords.pop("absolute", True) else Path(place)
    tools(keywords.get("compiler", "nvrtc"))
    keywords = {"arch": "sm_90", "include_dirs": [folder / "inc"], **keywords}
    return identity.compile(folder / "k.cu", **keywords)


def nvcc(**keywords):
    return {"compiler": "nvcc", **keywords}


MOVES = {
    "plain": (PLAIN, {}, True),
    "unused": ("template <class T> __device__ void g() { printf(__FILE__); }" + PLAIN, {}, True),
    "lineinfo": (PLAIN, {"options": ["-lineinfo"]}, False),
    "debug": (PLAIN, {"options": ["-G"], "kind": "ptx"}, False),
    "ltoir": (PLAIN, {"kind": "ltoir"}, False),
    "assert": (ASSERT, {}, False),
    "assert in ptx": (ASSERT, {"kind": "ptx"}, False),
    "builtin": ('__device__ int f() { return printf("%s", __builtin_FILE()); }', {}, False),
    "size": ("__device__ int f() { return sizeof(__FILE__); }", {}, False),
    "hash": (HASH, {}, False),
    "nvcc host code": (HOST, nvcc(kind="fatbin"), True),
    "nvcc assert": (ASSERT, nvcc(kind="fatbin", options=["-Xfatbin=-compress-all"]), False),
    "nvcc size": (HOST.replace("return clock()", "return sizeof(__FILE__)"), nvcc(), False),
}


@pytest.mark.parametrize("case", MOVES)
def test_a_moved_checkout_hits_exactly_if_it_gives_the_same_bytes(case):
    header, keywords, is_same = MOVES[case]
    checkouts(header)
    first, moved = at("here", **keywords), at("else/where", **keywords)
    fresh = at("else/where", **keywords, cache=False) if is_same else moved
    assert (moved.origin, fresh.data == first.data) == ("disk" if is_same else "compiled", is_same)
    forget()
    assert at("here", **keywords).origin == "disk"


def test_a_value_that_happens_to_agree_in_two_places_is_still_tied():
    checkouts("__device__ int f() { return sizeof(__FILE__) > 1000; }")
    assert at("here").inputs.location is not None


def test_only_the_folders_that_show_are_in_the_key(workdir):
    checkouts(ASSERT)
    at("here")
    assert at("else/where", include_dirs=[workdir / "here/inc"]).origin == "disk"


@pytest.mark.usefixtures("lean_nvcc")
def test_nvcc_does_not_trust_a_library_for_lying_on_its_default_path(workdir, monkeypatch):
    write({"lib/site.h": HASH.replace("int f()", "int unused()")})
    checkouts("#include <site.h>\n__device__ int f() { constexpr int id = SITE; return id; }")
    monkeypatch.setenv("CPATH", str(workdir / "lib"))
    assert at("here", **nvcc()).data != at("else/where", **nvcc()).data


def test_nvcc_names_a_system_header_as_it_was_given_wherever_a_link_leads(workdir):
    checkouts(PLAIN)
    os.symlink("here/inc", "a-link-with-a-long-name")
    options = ["-lineinfo", "-isystem", str(workdir / "a-link-with-a-long-name")]
    artifact = at("here", **nvcc(kind="ptx", include_dirs=[], options=options))
    assert b"a-link-with-a-long-name/f.h" in artifact.data


@pytest.mark.parametrize(
    ("header", "keywords", "is_same"),
    [
        (PLAIN, {"options": ["-lineinfo"]}, True),
        (ASSERT, {}, True),
        ('#line 1 "here/k.cu"\n' + PLAIN, {"options": ["-lineinfo"]}, False),
        (PLAIN, {"options": ["-G"]}, False),
        (PLAIN, {"kind": "ltoir"}, False),
    ],
    ids=["lineinfo", "assert", "relative line", "debug", "ltoir"],
)
def test_the_working_directory_is_in_the_key_exactly_if_it_reaches_the_output(
    header, keywords, is_same, workdir, monkeypatch
):
    checkouts(header)
    first = at("here", **keywords)
    monkeypatch.chdir("else")
    again, fresh = (at(workdir / "here", **keywords, cache=cache) for cache in (True, False))
    assert (again.origin != "compiled", fresh.data == first.data) == (is_same, is_same)


def test_the_shells_name_for_the_working_directory_is_an_input(workdir, monkeypatch):
    os.symlink(".", "link")
    for name, shown in [("link", "link/kernel.cu"), ("", "kernel.cu"), ("gone", "kernel.cu")] * 2:
        monkeypatch.setenv("PWD", str(workdir / name))
        assert f'"{workdir}/{shown}"'.encode() in build(options=["-lineinfo"]).data


@pytest.mark.parametrize(
    ("inside", "keywords"),
    [
        (True, {"options": ["-lineinfo"]}),
        (True, {"options": ["-G"], "absolute": False}),
        (True, {"kind": "ltoir"}),
        (False, {"options": ["-lineinfo"]}),
        (False, {"options": ["-lineinfo"], "absolute": False}),
        (True, nvcc(options=["-lineinfo"], kind="fatbin")),
    ],
    ids=str,
)
def test_below_the_base_folder_every_checkout_gives_the_same(
    inside, keywords, workdir, monkeypatch
):
    checkouts(ASSERT)
    results = []
    for place, cache in (("here", True), ("else/where", True), ("else/where", False)):
        monkeypatch.setenv("IDENTITY_BASE_DIR", str(workdir / place))
        monkeypatch.chdir(workdir / place if inside else workdir)
        results.append(at("." if inside else place, **keywords, cache=cache))
    assert [artifact.origin != "compiled" for artifact in results] == [False, True, False]
    assert len({artifact.identity for artifact in results}) == 1
    assert os.fsencode(workdir) not in results[0].data


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_a_toolkit_and_a_forced_header_below_the_base_folder_are_relative_too(
    compiler, workdir, monkeypatch
):
    toolkit = os.path.commonpath([*tools(compiler).include_dirs])
    write({"v.h": "#include <cuda/std/utility>\n#define V cuda::std::exchange(o[1], 2)"})
    monkeypatch.setenv("IDENTITY_BASE_DIR", os.path.commonpath([toolkit, workdir]))
    options = ["-G", f"--pre-include={workdir}/v.h"]
    artifact = build("", compiler=compiler, options=options)
    assert (artifact.options[1], artifact.findings) == ("--pre-include=v.h", ())
    assert b'"/proc/self/cwd/../' in artifact.data
    assert b'"' + os.fsencode(toolkit) not in artifact.data


def test_the_base_folder_must_be_absolute(monkeypatch):
    monkeypatch.setenv("IDENTITY_BASE_DIR", "src")
    with pytest.raises(InputError, match="IDENTITY_BASE_DIR is 'src'"):
        build()


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_the_warnings_of_a_hit_name_this_checkouts_files(compiler, monkeypatch, lean_nvcc):
    checkouts("#warning k.cu is old\n__device__ int f() { int unused; return 1; }")
    monkeypatch.chdir("here")
    at(".", absolute=False, compiler=compiler)
    hit, fresh = (at("../else/where", compiler=compiler, cache=cache) for cache in (True, False))
    assert (hit.origin, hit.log) == ("disk", fresh.log)
    assert "else/where/inc/f.h(2)" in hit.log


def test_a_removed_working_directory_does_no_harm_to_absolute_paths(workdir):
    checkouts(PLAIN)
    os.mkdir("gone")
    os.chdir("gone")
    os.rmdir("../gone")
    assert at(workdir / "here").key
    with pytest.warns(identity.IdentityWarning, match="unknown-directory"):
        assert build('#include "f.h"\n#define V f()', include_dirs=[workdir / "here/inc"]).data


def test_the_compiler_stays_where_an_option_may_name_a_relative_path(workdir, monkeypatch):
    checkouts(PLAIN)
    write({"mine/w.h": "#define W 1", "here/mine/w.h": "#error from the base folder"})
    write({"here/inc/f.h": f"#include <w.h>\n{PLAIN}"})
    monkeypatch.setenv("IDENTITY_BASE_DIR", str(workdir / "here"))
    with pytest.warns(identity.IdentityWarning, match="untracked-option"):
        assert at("here", **nvcc(options=["-Xcompiler=-Imine"])).data


def test_a_warning_keeps_the_name_that_a_line_directive_gave(workdir):
    checkouts(f'#line 1 "{workdir}/here/k.cu"\n#warning old\n{PLAIN}')
    at("here")
    assert f"{workdir}/here/k.cu(1)" in at("else/where").log
