"""What `identity.compile` promises its caller, against the real compiler."""

import hashlib
import os
import warnings
from pathlib import Path

import pytest

import identity
from identity import CacheMissError, CompileError, IdentityWarning, UncacheableError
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


@pytest.mark.parametrize("end", [" ", "\n", "\r\n", "\t"], ids=ascii)
def test_white_space_after_a_folder_is_dropped_as_nvrtc_drops_it(end):
    write({"vendor/v.h": "#define V 1", "w.h": ""})
    keywords = {"include_dirs": [f"mine{end}", "vendor"], "options": [f"--pre-include=w.h{end}"]}
    assert value(build("#include <v.h>", **keywords)) == 1
    write({"mine/v.h": "#define V 2"})
    assert value(build("#include <v.h>", **keywords)) == 2


@pytest.mark.parametrize(
    "line", ['#line 7 "gen.py"', '# 7 "gen.py"', '# 1 "a.h" 1', "#line 7", "#line N NAME"]
)
def test_generated_code_with_line_directives_is_cached(line):
    write({"a.h": f'{line}\n#include "v.h"', "v.h": "#define V 5", "gen.py": ""})
    source = f'#define N 3\n#define NAME "gen.py"\n{line}\n#include "a.h"\n{line}'
    first, again = build(source), build(source)
    assert (value(first), again.origin) == (5, "memory")


def test_a_miss_in_an_empty_store_hashes_the_compiler_while_it_runs():
    """Each waits for the other to begin, so the test fails if either must end first."""
    code = """
        import hashlib, threading
        from identity.toolchain.nvrtc import Nvrtc

        def overlapping(work, begun, other):
            def both(*arguments):
                begun.set()
                assert other.wait(30), f"{work.__name__} ran alone"
                return work(*arguments)
            return both

        hashing, compiling = threading.Event(), threading.Event()
        hashlib.file_digest = overlapping(hashlib.file_digest, hashing, compiling)
        Nvrtc.compile = overlapping(Nvrtc.compile, compiling, hashing)
        assert build().key
        print(hashing.is_set(), compiling.is_set())
    """
    assert finish(start(code)) == "True True"
