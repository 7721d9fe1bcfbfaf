"""What `identity.compile` promises its caller, against the real compiler."""

import hashlib
import os
import shutil
import warnings
from pathlib import Path

import pytest

import identity
from identity import CacheMissError, CompileError, IdentityWarning, UncacheableError, toolchain
from identity.cache.local import store
from identity.errors import InputError
from tests.support import KERNEL, build, finish, forget, let_files_settle, start, value, write

pytestmark = pytest.mark.usefixtures("workdir")


def test_a_hit_is_what_was_compiled_with_its_log_and_symbols():
    source = "#warning careful\ntemplate <class T> __global__ void fill(T* o) { *o = 1; }"

    def again():
        return identity.compile(source, arch="sm_90", names=["fill<float>"])

    first, second = again(), again()
    forget()
    third = again()
    assert [a.origin for a in (first, second, third)] == ["compiled", "memory", "disk"]
    assert first.data.startswith(b"\x7fELF")
    for artifact in (first, second, third):
        assert artifact.identity == first.identity
        assert artifact.digest == hashlib.sha256(artifact.data).hexdigest()
        assert artifact.symbols == {"fill<float>": "_Z4fillIfEvPT_"}
        assert "careful" in artifact.log
        assert artifact.findings == ()


def test_ptx_is_text_without_its_nul():
    assert build().data.decode().rstrip().endswith("}")


def test_another_process_compiles_the_same_bytes():
    code = """
        source = "namespace { __global__ void hidden(int* o) { *o = 1; } }"
        print(identity.compile(source, arch="sm_90", names=["hidden"], cache=False).digest)
    """
    first, second = map(finish, [start(code), start(code)])
    assert first == second


@pytest.mark.parametrize(
    "save", [lambda t: "\ufeff" + t, lambda t: t.replace("\n", "\r\n")], ids=["bom", "crlf"]
)
def test_a_source_as_windows_saves_it_has_the_key_of_a_clean_one(save):
    text = "#define V \\\n 3" + KERNEL
    Path("k.cu").write_text(text)
    clean = identity.compile(Path("k.cu"), arch="sm_90")
    Path("k.cu").write_bytes(save(text).encode())
    assert identity.compile(Path("k.cu"), arch="sm_90").key == clean.key
    assert value(build('#include "v.h"', headers={"v.h": save("#define V 4\n")})) == 4


def test_a_file_finds_the_headers_beside_it_not_those_in_the_working_directory():
    write({"src/k.cu": '#include "v.h"' + KERNEL, "src/v.h": "#define V 1", "v.h": "#define V 2"})
    artifact = identity.compile(Path("src/k.cu"), arch="sm_90", kind="ptx")
    assert (artifact.name, value(artifact)) == ("k.cu", 1)


def test_a_compile_error_shows_the_log():
    with pytest.raises(CompileError, match=r'kernel\.cu\(2\): error: identifier "V"') as caught:
        build("")
    assert "undefined" in caught.value.log


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"source": Path("missing.cu")}, "missing.cu cannot be read"),
        ({"source": Path("/dev/zero")}, "larger than the limit"),
        ({"source": "int a;".encode("utf-16")}, "save it as UTF-8"),
        ({"source": 3}, "the source is a int"),
        ({"arch": "sm_12"}, "no target 'sm_12'; it knows .*sm_90"),
        ({"arch": 90}, "no target 90"),
        ({"arch": "compute_90"}, "no machine code"),
        ({"kind": "exe"}, "no kind 'exe'"),
        ({"kind": "fatbin"}, "no fatbin"),
        ({"compiler": "gcc"}, "no compiler 'gcc'"),
        ({"options": ["-I"]}, "-I needs a value"),
        ({"options": [3]}, "options should be text"),
        ({"options": ["-DA\0"]}, "NUL"),
        ({"options": ["-arch=sm_80"]}, "name one target"),
        ({"headers": {"a.h": 1}}, "the header a.h"),
        ({"revisions": ["a"]}, "revisions should be"),
        ({"revisions": {"a": object()}}, "cannot be part of an identity"),
    ],
)
def test_a_bad_argument_is_named(keywords, message):
    with pytest.raises(InputError, match=message):
        identity.compile(**{"source": "", "arch": "sm_90", **keywords})


def test_a_volatile_kernel_warns_once_and_strictly_fails(monkeypatch):
    volatile = "\n#define V __TIME__[7]"
    with pytest.warns(IdentityWarning, match="__TIME__") as caught:
        artifacts = [build(volatile), build(volatile)]
    assert [w.filename for w in caught] == [build.__code__.co_filename]
    assert {(a.key, a.origin) for a in artifacts} == {(None, "compiled")}
    monkeypatch.setenv("IDENTITY_STRICT", "1")
    with pytest.raises(UncacheableError) as error:
        build(volatile)
    assert error.value.findings == artifacts[0].findings


def test_fail_on_miss_serves_hits_and_explains_misses(monkeypatch):
    build(options=["-DA=1"])
    monkeypatch.setenv("IDENTITY_FAIL_ON_MISS", "1")
    forget()
    assert build(options=["-DA=1"]).origin == "disk"
    with pytest.raises(CacheMissError, match="option -DA 1 -> 2"):
        build(options=["-DA=2"])


def test_with_the_cache_off_nothing_is_read_or_written(store_dir, monkeypatch):
    key = build(cache=False).key
    monkeypatch.setenv("IDENTITY_NO_CACHE", "1")
    assert (build().origin, build().key) == ("compiled", key)
    assert not store_dir.exists()


def test_switching_a_header_back_hits_again():
    origins = []
    for number in (1, 2, 1, 2):
        write({"v.h": f"#define V {number}"})
        artifact = build('#include "v.h"')
        assert value(artifact) == number
        origins.append(artifact.origin)
    assert origins == ["compiled", "compiled", "disk", "disk"]


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize(
    "change",
    [
        lambda: write({"b/lib/v.h": "#define V 2"}),
        lambda: write({"a/lib/v.h": "#define V 2"}),
        lambda: (write({"c/v.h": "#define V 2"}), os.rename("c", "a/lib")),
        lambda: (os.rmdir("lib/v.h"), write({"lib/v.h": "#define V 2"})),
    ],
    ids=["edit", "shadow", "folder moved in", "folder becomes header"],
)
def test_a_witness_does_not_outlive_what_it_saw(tier, change):
    write({"a/other.h": "", "b/lib/v.h": "#define V 1"})
    os.makedirs("lib/v.h")
    let_files_settle()
    build('#include "lib/v.h"', include_dirs=["a", "b"])
    change()
    if tier == "disk":
        forget()
    assert value(build('#include "lib/v.h"', include_dirs=["a", "b"])) == 2


def test_a_hit_in_a_new_process_reads_no_header():
    write({"v.h": "#define V 1"})
    let_files_settle()
    build('#include "v.h"')
    code = """
        sys.addaudithook(lambda event, args: event == "open" and args[0] == "v.h" and print("read"))
        print(build('#include "v.h"').origin)
    """
    assert finish(start(code)) == "disk"


@pytest.mark.parametrize("kind", ["cubin", "ptx"])
@pytest.mark.parametrize(
    ("header", "options", "origin"),
    [
        ("__device__ int f() { return 1; }", [], "disk"),
        ("__device__ int f() { return 1; }", ["-lineinfo"], "compiled"),
        ("__device__ int f() { assert(clock()); return 1; }", [], "compiled"),
        ('__device__ int f() { return printf("%s", __builtin_FILE()); }', [], "compiled"),
        ("__device__ int f() { return sizeof(__FILE__); }", [], "compiled"),
    ],
    ids=["plain", "lineinfo", "assert", "builtin", "sizeof"],
)
def test_a_moved_checkout_hits_unless_paths_reach_the_output(
    workdir, header, options, origin, kind
):
    write({"here/k.cu": "#include <f.h>\n#define V f()" + KERNEL, "here/inc/f.h": header})
    shutil.copytree("here", "elsewhere")

    def at(place, **more):
        source, include_dirs = workdir / place / "k.cu", [workdir / place / "inc"]
        return identity.compile(source, None, "sm_90", kind, include_dirs, options, **more)

    at("here")
    moved = at("elsewhere")
    assert moved.origin == origin
    assert moved.data == at("elsewhere", cache=False).data
    forget()
    assert at("here").origin == "disk"


@pytest.mark.parametrize("keywords", [{"options": ["-lineinfo"]}, {"kind": "ltoir"}])
def test_the_working_directory_is_in_the_key_where_it_reaches_the_output(keywords, monkeypatch):
    first = build(**keywords)
    os.mkdir("other")
    monkeypatch.chdir("other")
    assert build(**keywords).key not in (None, first.key)


def around_compile(monkeypatch, before, after):
    """Run these just before and after the real compiler, the first time that it is called."""
    tools = toolchain.select("nvrtc", store.current().hashes)
    real, calls = tools.compile, []

    def compile(job):
        calls.append(job)
        if len(calls) == 1:
            let_files_settle()
            before()
        output = real(job)
        if len(calls) == 1:
            after()
        return output

    monkeypatch.setattr(tools, "compile", compile)


def relink(target):
    os.symlink(target, "next")
    os.replace("next", "inc")


def edit(number, name="one/v.h"):
    return lambda: write({name: f"#define V {number}"})


def nothing():
    pass


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (edit(2), nothing),
        (nothing, edit(2)),
        (edit(2), edit(1)),
        (edit(2, "v.h"), nothing),
        (edit(2, "v.h"), lambda: os.remove("v.h")),
        (lambda: relink("two"), lambda: relink("one")),
    ],
    ids=["before", "after", "undone", "shadowed", "shadowed briefly", "relinked briefly"],
)
def test_a_change_during_the_compile_is_never_stored_under_the_wrong_key(
    monkeypatch, before, after
):
    write({"one/v.h": "#define V 1", "two/v.h": "#define V 2"})
    os.symlink("one", "inc")
    around_compile(monkeypatch, before, after)
    with pytest.warns(IdentityWarning, match="changed-during-compile"):
        assert build('#include "v.h"', include_dirs=["inc"]).key is None
    Path("v.h").unlink(missing_ok=True)
    for number in (1, 2):
        edit(number)()
        assert value(build('#include "v.h"', include_dirs=["inc"])) == number


def test_logs_written_beside_the_source_do_not_prevent_caching(monkeypatch):
    write({"inc/v.h": "#define V 1"})
    around_compile(monkeypatch, lambda: write({"a.log": ""}), lambda: write({"b.log": ""}))
    assert build('#include "v.h"', include_dirs=["inc"]).key


def test_a_header_that_the_analyser_missed_is_caught_by_the_compilers_list(monkeypatch):
    tools = toolchain.select("nvrtc", store.current().hashes)
    if tools.library.release < (13, 0):
        pytest.skip("this NVRTC does not list what it read")
    write({"v.h": "#define V 1"})
    real = tools.analyse
    monkeypatch.setattr(tools, "analyse", lambda job, r: real(job._replace(source=b""), r))
    with pytest.warns(IdentityWarning, match="v.h: .*manifest-incomplete"):
        assert build('#include "v.h"').key is None


def test_a_rebuild_consults_no_cache_even_if_it_cannot_evict(monkeypatch):
    artifact = build()

    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(store.current().directory, "remove", refuse)
    with warnings.catch_warnings(action="error"):
        again = artifact.rebuild()
    assert (again.origin, again.identity) == ("compiled", artifact.identity)


def test_the_memory_layer_is_bounded(monkeypatch):
    monkeypatch.setenv("IDENTITY_MEMORY_SIZE", "12K")
    for number in (1, 2, 1, 3):
        build(f"#define V {number}")
    assert [build(f"#define V {number}").origin for number in (1, 2)] == ["memory", "disk"]


@pytest.mark.parametrize("odd", ["\x1b", "\udcff", '"', "\n", " ", "é"], ids=ascii)
def test_any_character_may_stand_in_a_name_or_a_folder(odd):
    write({f"a{odd}b/v.h": "#define V 7"})
    keywords = {"name": f"a{odd}b.cu", "include_dirs": [f"a{odd}b"]}
    assert value(build("#include <v.h>", **keywords)) == 7
    forget()
    assert build("#include <v.h>", **keywords).origin == "disk"


def test_a_first_miss_that_looks_in_the_working_directory_compiles_once():
    code = """
        from identity.toolchain.nvrtc import Nvrtc
        plain, Nvrtc.compile = Nvrtc.compile, lambda *call: print("compiled") or plain(*call)
        build('#include "v.h"', headers={"v.h": "#define V 7"})
    """
    let_files_settle()
    assert finish(start(code)) == "compiled"


@pytest.mark.parametrize(
    ("arch", "message"),
    [("sm_80a", "ask for sm_80"), ("sm_90f", "ask for sm_90"), ("sm_090", "has no target")],
)
def test_a_target_that_does_not_exist_is_not_blamed_on_the_source(arch, message):
    with pytest.raises(InputError, match=message):
        build(arch=arch)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100f"])
def test_the_first_target_with_each_suffix_compiles(arch):
    assert f".target {arch}".encode() in build(arch=arch).data
