"""The same bytes in every checkout, which still link, and the report of a build."""

import json
import os
import shutil
from pathlib import Path

import pytest

import identity
from identity.cache.local import store
from identity.cache.shared import bundles
from identity.errors import InputError
from identity.launcher import build_record
from tests.audit.support import run as command
from tests.cache.fleet import Fleet
from tests.launcher.support import LEAN, TWO_TARGETS, WRAP, made, nvcc, run, stats, wrap
from tests.support import REPO, write

FILES = {
    "src/k.cu": """#include <where.h>
        #include <system.h>
        const char* f() { return __FILE__; }
        namespace { __global__ void k(const char** o) { *o = where(); } }
        void* g() { return (void*)k; }
    """,
    "inc/where.h": "inline __device__ const char* where() { return __FILE__; }",
    "sys/system.h": "",
    "build/other": "",
}
# It defines nothing external, so two copies can be in one program.
REGISTRAR = """int add(int (*)());
namespace {
__device__ int calls;
template <class T> __global__ void k(T* o) { *o = ++calls; }
int run() {
    int *o, result = 0;
    cudaMalloc(&o, 4);
    k<<<1, 1>>>(o);
    cudaMemcpy(&result, o, 4, cudaMemcpyDeviceToHost);
    return result;
}
int added = add(run);
}
"""
COUNTER = """int add(int (*)());
namespace {
struct Counter { virtual int next() { static int calls; return ++calls; } };
template <class T> int run() { return T().next(); }
int added = add(run<Counter>);
}
"""
MAIN = """#include <stdio.h>
int (*runs[9])(), count;
int add(int (*run)()) { return runs[count++] = run, 0; }
int main() { while (count) printf("%d", runs[--count]()); }
"""


def checkout(name):
    write({f"{name}/{path}": text for path, text in FILES.items()})
    return os.path.abspath(name)


def arguments(top):
    return "-c", f"{top}/src/k.cu", f"-I{top}/inc", "-isystem", f"{top}/sys", "-MD"


@pytest.mark.parametrize("debug", [["-lineinfo", "-g", *TWO_TARGETS], ["-G", "-rdc=true"]])
def test_relative_paths_give_the_same_bytes_in_another_checkout(debug):
    mine, yours = (f"{checkout(name)}/build" for name in ("mine", "yours-elsewhere"))
    first, _ = made(*arguments(".."), *debug, cwd=mine)
    assert made(*arguments(".."), *debug, cwd=yours) == (first, True)
    assert made(*arguments(".."), *debug, cwd=yours, IDENTITY_NO_CACHE="1")[0] == first
    assert b"mine" not in first


@pytest.mark.parametrize("build", ["{}/build", "{}-build"])
def test_so_do_absolute_paths_below_the_base_folder(build):
    results = []
    for top in checkout("mine"), checkout("pip-install-x1y2"):
        os.makedirs(folder := build.format(top), exist_ok=True)
        write({f"{top}/first.h": '#include "second.h"', f"{top}/second.h": ""})
        words = *arguments(top), "-g", "-include", f"{top}/first.h"
        settings = {"IDENTITY_BASE_DIR": top, "NVCC_PREPEND_FLAGS": "-ccbin=g++"}
        results.append(made(*words, cwd=folder, **settings))
        rules = Path(folder, "out.d").read_text().replace("\\", " ").split()
        assert rules[:3] == ["out", ":", f"{top}/src/k.cu"]
        assert rules[-2:] == [f"{top}/inc/where.h", f"{top}/sys/system.h"]
        assert all(Path(folder, path).is_file() for path in rules[2:])
    assert results[1] == (results[0][0], True)


def test_without_either_an_object_has_its_own_paths_and_serves_other_build_folders():
    made(*arguments(checkout("mine")))
    data, is_hit = made(*arguments(top := checkout("yours")))
    assert (is_hit, f"{top}/src/k.cu".encode() in data) == (False, True)
    assert made(*arguments(top), cwd="mine") == (data, True)


def equal_objects(text, *options):
    """One text in two folders, twice from one, and as a recursive make compiles it."""
    write({"a/src/k.cu": text, "b/src/k.cu": text, "main.cpp": MAIN, ".git": ""})
    places = [(".", "a/src/k.cu", "1.o"), (".", "a/src/k.cu", "2.o")]
    places += [("a", "src/k.cu", "k.o"), ("b", "src/k.cu", "k.o")]
    for cwd, source, output in places:
        wrap(*options, "-arch=sm_80", source, "-o", output, cwd=cwd)
    assert stats().uncached == {}
    return [os.path.join(cwd, output) for cwd, _, output in places]


@pytest.mark.parametrize("host", ["g++", "clang++"])
def test_equal_objects_are_one_entry_and_each_has_its_own_anonymous_namespace(host):
    if not shutil.which(host):
        pytest.skip(f"needs {host}")
    objects = equal_objects(COUNTER, "-c", "-ccbin", host, *LEAN)
    assert len({Path(path).read_bytes() for path in objects}) == stats().misses == 1
    # The wheels have their libraries where nvcc does not look.
    libraries = Path(nvcc()).parent.parent / "lib"
    run(nvcc(), "-nodlink", "main.cpp", *objects, f"-L{libraries}", "-o", "program")
    assert run("./program").stdout == b"1111"


@pytest.mark.parametrize("option", ["-rdc=true", "-ewp"])
def test_equal_objects_for_the_devices_linker_have_different_names(option):
    objects = equal_objects(COUNTER, "-c", option, *LEAN)
    run(nvcc(), "-dlink", "-arch=sm_80", *objects, "-cudadevrt=none", "-o", "linked.o")
    run("ld", "-r", *objects, "linked.o", "-o", "all.o")


@pytest.mark.gpu
@pytest.mark.parametrize("phase", ["-c", "-dc"])
def test_equal_objects_run_with_a_state_of_their_own(phase):
    run(nvcc(), "-arch=sm_80", "main.cpp", *equal_objects(REGISTRAR, phase), "-o", "program")
    assert run("./program").stdout == b"1111"


def test_compile_makes_the_same_object_and_takes_several_targets():
    write({"k.cu": "__global__ void k() {}"})
    keywords = {"compiler": "nvcc", "options": LEAN}
    artifact = identity.compile(Path("k.cu"), arch=["sm_80", "sm_90"], kind="object", **keywords)
    gencodes = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (80, 90)]
    assert made("-c", "k.cu", *gencodes) == (artifact.data, True)
    assert artifact.arch == "sm_80,sm_90"
    with pytest.raises(InputError, match="must be linked"):
        artifact.load()
    fatbin = identity.compile(Path("k.cu"), arch="sm_80,sm_90", kind="fatbin", **keywords)
    assert fatbin.data.count(b"\x7fELF") == 2
    with pytest.raises(InputError, match="a cubin has one target"):
        identity.compile(Path("k.cu"), arch=["sm_80", "sm_90"], **keywords)


def test_an_object_from_text_is_reproducible_with_debug_data():
    keywords = {"arch": "sm_90", "kind": "object", "compiler": "nvcc", "cache": False}
    source, options = "__global__ void k() {}", [*LEAN, "-g", "-G", "-ccbin", "g++"]
    first, second = (identity.compile(source, options=options, **keywords) for _ in range(2))
    assert (first.findings, first.data) == ((), second.data)


def test_the_remote_and_bundles_carry_objects(workdir, monkeypatch):
    fleet, words = Fleet(workdir, monkeypatch), arguments(".")
    fleet.new_machine(signs="ci")
    remote = {"IDENTITY_REMOTE": f"file://{workdir}/remote"}
    first, _ = made(*words, cwd=checkout("ci"), **remote)
    bundles.export(store.current(), Path("objects.bundle"))
    fleet.new_machine()
    assert made(*words, cwd=checkout("node"), **remote) == (first, True)
    fleet.new_machine()
    bundles.import_(store.current(), Path("objects.bundle"))
    run(
        *WRAP, "no-nvcc", *LEAN, *words, "-o", "out", cwd=checkout("bare"), IDENTITY_NO_COMPILER="1"
    )
    assert Path("bare/out").read_bytes() == first
    assert "./inc/where.h" in Path("bare/out.d").read_text()


def recorded(name):
    top = os.path.abspath(name)
    settings = {"IDENTITY_BASE_DIR": top, "IDENTITY_BUILD_RECORD": f"{top}/record"}
    made(*arguments(top), "-lineinfo", cwd=f"{top}/build", **settings)
    return "audit", "--build", f"{name}/record"


def test_a_builds_report_can_be_compared_rebuilt_and_signed():
    checkout("mine"), checkout("yours")
    command("keygen", "ci.key")
    command(*recorded("mine"), "--rebuild", "-o", "mine.json")
    assert [source.reproduced for source in identity.audit.read("mine.json").sources] == [True]
    command(*recorded("yours"), "-o", "signed.json", "--sign", "ci.key")
    command("verify", "signed.json", "mine/build/out", "--key", "ci.key.pub")
    command("diff", "mine.json", "signed.json")
    write({"yours/inc/where.h": FILES["inc/where.h"].replace("__FILE__", "0")})
    command(*recorded("yours"), "-o", "edited.json")
    assert "where.h" in command("diff", "mine.json", "edited.json", status=1)
    write({"yours/build/out": "something else"})
    assert "output-changed" in command("audit", "--build", "yours/record", status=1)


def test_a_record_has_what_was_left_to_nvcc_too():
    write({"k.cu": "int f() { return 1; }", "wrong.cu": "wrong"})
    wrap(*LEAN, "-c", "k.cu", "-Xcompiler=-march=native", IDENTITY_BUILD_RECORD="record")
    wrap(*LEAN, "-c", "wrong.cu", IDENTITY_BUILD_RECORD="record", status=None)
    made, failed = command("audit", "--build", "record", "--json", status=1)["sources"]
    assert (made["key"], made["size"]) == (None, os.path.getsize("k.o"))
    codes = [source["findings"][0]["code"] for source in (made, failed)]
    assert codes == ["left-to-nvcc", "compile-failed"]


def test_the_sample_of_a_record_opens_and_a_wrong_one_is_refused():
    shutil.copytree(REPO / "fixtures/build-record-v1", "record")
    (step,) = build_record.read(Path("record"))
    assert (step.source, step.arch, step.kind) == ("k.cu", "sm_90", "object")
    assert "k.cu" in command("audit", "--build", "record")
    assert "records no build" in command("audit", "--build", "missing", status=2)
    write({"record/a.step.json": json.dumps({"version": 2})})
    assert "format version 2" in command("audit", "--build", "record", status=2)
