"""Bundles, and running from one with no compiler."""

import os
import shutil
from pathlib import Path

import attrs
import pytest

import identity
from identity import CacheMissError, IdentityWarning, signing, toolchain
from identity.cache import get_or_build
from identity.cache.local import lookup, maintenance, store
from identity.cache.shared import bundles, container
from identity.cuda import device
from identity.errors import InputError, StoreError, ToolchainError
from tests.audit.support import run
from tests.support import KERNEL, build, finish, let_files_settle, start, value, write

BUNDLE = Path("kernels.bundle")
HALF = '#include <cuda_fp16.h>\n#include "v.h"'


@pytest.fixture
def ship(fleet, monkeypatch):
    """Move what has been built to a new machine that has no compiler."""

    def ship():
        bundles.export(store.current(), BUNDLE)
        fleet.new_machine()
        bundles.import_(store.current(), BUNDLE)
        monkeypatch.setenv("IDENTITY_NO_COMPILER", "1")
        monkeypatch.setenv("IDENTITY_NVRTC", "none")  # so that to look for one is an error
        monkeypatch.setenv("IDENTITY_NVCC", "none")

    return ship


def names():
    return sorted(entry.name for entry in maintenance.listing(store.current()))


def test_imported_entries_hit_and_are_still_checked(fleet):
    write({"v.h": "#define V 1"})
    first = build('#include "v.h"')
    get_or_build({"n": 1}, lambda: b"code")
    exported = bundles.export(store.current(), BUNDLE)
    fleet.new_machine()
    assert bundles.import_(store.current(), BUNDLE) == exported
    assert exported.entries == 2
    second = build('#include "v.h"')
    assert (second.origin, second.data) == ("disk", first.data)
    assert get_or_build({"n": 1}, pytest.fail).data == b"code"
    write({"v.h": "#define V 2"})
    assert value(build('#include "v.h"')) == 2


def test_an_export_can_be_narrowed(fleet):
    for name, arch in (("gemm.cu", "sm_80"), ("gemv.cu", "sm_90"), ("sum.cu", "sm_90")):
        build(name=name, arch=arch)
    bundles.export(store.current(), BUNDLE, names=["gem*"], architectures=["sm_90"])
    with pytest.raises(InputError, match="no such entry"):
        bundles.export(store.current(), BUNDLE, names=["conv*"])
    fleet.new_machine()
    bundles.import_(store.current(), BUNDLE)
    assert names() == ["gemv.cu"]
    assert not list(Path().glob(".*.tmp"))


def test_an_export_warns_of_a_name_or_a_target_that_matched_nothing(fleet):
    for name, arch in (("gemm.cu", "sm_80"), ("sum.cu", "sm_90")):
        build(name=name, arch=arch)
    narrowed = {"names": ["gem*", "conv*"], "architectures": ["sm_80", "sm_90"]}
    with pytest.warns(IdentityWarning) as caught:
        assert bundles.export(store.current(), BUNDLE, **narrowed).entries == 1
    assert [str(warning.message) for warning in caught] == [
        "the bundle has no entry for --name conv*, --arch sm_90; `identity cache list` shows "
        "what the cache holds"
    ]


@pytest.mark.parametrize("arch", ["sm_80,sm_90", "sm_90"])
def test_a_build_for_several_targets_is_exported_for_any_of_them(fleet, arch):
    several = attrs.evolve(build(), inputs=None, described={"arch": "sm_80,sm_90"})
    lookup.save(store.current(), several)
    assert run("cache", "export", BUNDLE, "--arch", arch).startswith("Exported 1 entry")


def test_an_export_replaces_nothing_but_a_bundle(fleet):
    build()
    key = Path(fleet.key())
    before = key.read_bytes()
    with pytest.raises(InputError, match="not a bundle"):
        bundles.export(store.current(), key)
    assert key.read_bytes() == before


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: data[:-40] + b"x" + data[-39:], "not the one that was signed"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data * 2, "goes on after"),
        (lambda data: data[:52] + b"\1" + data[53:], "signature does not match"),
        (lambda data: data[:52] + b"\xff" * 4 + data[56:], "the limit is 100000"),
        (lambda data: data[:16] + b"\2" + data[17:], "format version 2"),
        (lambda data: data.replace(b"\n", b"\r\n"), "not a bundle"),
    ],
)
def test_nothing_of_a_damaged_bundle_is_stored(fleet, damage, reason):
    for n in range(2):
        get_or_build({"n": n}, lambda: b"code" * 10)
    bundles.export(store.current(), BUNDLE)
    BUNDLE.write_bytes(damage(BUNDLE.read_bytes()))
    fleet.new_machine()
    with pytest.raises(InputError, match=reason):
        bundles.import_(store.current(), BUNDLE)
    assert names() == []


def test_a_bundle_needs_a_trusted_signer_room_and_a_real_file(fleet, monkeypatch):
    build()
    bundles.export(store.current(), BUNDLE)
    fleet.new_machine(trusts=("other",))
    with pytest.raises(InputError, match="not trusted"):
        bundles.import_(store.current(), BUNDLE)
    fleet.new_machine()
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="regular file"):
        bundles.import_(store.current(), Path("pipe"))
    monkeypatch.setenv("IDENTITY_CACHE_SIZE", "1K")
    with pytest.raises(StoreError, match="IDENTITY_CACHE_SIZE"):
        bundles.import_(store.current(), BUNDLE)
    assert names() == []


def test_a_remote_entry_cannot_be_passed_off_as_a_bundle(fleet):
    with BUNDLE.open("w+b") as file:
        container.write(file, container.Purpose.REMOTE, [build()], signing.private_key(fleet.key()))
        file.seek(0)
        file.write(container.Purpose.BUNDLE.value)
    with pytest.raises(InputError, match="signature does not match"):
        bundles.import_(store.current(), BUNDLE)


def test_with_no_compiler_none_is_loaded(ship):
    write({"v.h": "#define V 1"})
    built = build(HALF, kind="cubin")
    ship()
    code = f"""
        a = build({HALF!r}, kind="cubin")
        print(a.origin, a.digest, "libnvrtc" in Path("/proc/self/maps").read_text())"""
    assert finish(start(code)) == f"disk {built.digest} False"


def test_with_no_compiler_every_change_is_a_miss_that_says_why(ship):
    write({"b/v.h": "#define V 1"})
    usual = {"prelude": HALF, "include_dirs": ["a", "b"]}
    build(**usual)
    ship()
    let_files_settle()
    assert [build(**usual).origin for _ in range(2)] == ["disk", "memory"]
    calls = {
        "kernel.cu changed": {"prelude": HALF + " "},
        "option -DX added": {"options": ["-DX"]},
        "arch sm_90 -> sm_80": {"arch": "sm_80"},
        "include folders 3 -> 2": {"include_dirs": ["a"]},
        "revisions r unset -> 1": {"revisions": {"r": 1}},
        "compiler nvrtc -> nvcc": {"compiler": "nvcc"},
        "no bundle with other.cu": {"name": "other.cu"},
    }
    for reason, change in calls.items():
        with pytest.raises(CacheMissError, match=reason):
            build(**usual | change)
    for path, what in (("a/cuda_fp16.h", "appeared"), ("b/v.h", "changed")):
        write({path: "#define V 2"})
        with pytest.raises(CacheMissError, match=f"{path} {what}"):
            build(**usual)
        os.remove(path)
    with pytest.raises(CacheMissError, match=r"b/v\.h is gone"):
        build(**usual)
    with pytest.raises(InputError, match="no target 'hopper'"):
        build(arch="hopper")


def test_with_no_compiler_a_local_build_is_told_from_one_for_another_target(monkeypatch):
    build()
    build(arch="sm_80")
    monkeypatch.setenv("IDENTITY_NO_COMPILER", "1")
    for arch in ("sm_90", "sm_80"):
        with pytest.raises(CacheMissError, match="it was not imported from a bundle"):
            build(arch=arch)


def test_with_no_compiler_the_toolkits_headers_may_be_missing_but_not_different(ship, monkeypatch):
    write({"toolkit/cuda_v.h": "#define V 1"})
    tools = toolchain.select("nvrtc", store.current().hashes)
    monkeypatch.setitem(vars(tools), "include_dirs", (os.path.abspath("toolkit"),))
    build("#include <cuda_v.h>")
    ship()
    write({"toolkit/cuda_v.h": "#define V 2"})
    with pytest.raises(CacheMissError, match=r"cuda_v\.h changed"):
        build("#include <cuda_v.h>")
    shutil.rmtree("toolkit")
    assert value(build("#include <cuda_v.h>")) == 1


def test_with_no_compiler_a_checkout_may_move_unless_paths_are_in_the_code(ship, monkeypatch):
    write({"here/k.cu": "#define V 1" + KERNEL})
    monkeypatch.chdir("here")
    for options in ([], ["-lineinfo"]):
        identity.compile(Path("k.cu"), arch="sm_90", options=options)
    ship()
    assert identity.compile(Path("k.cu"), arch="sm_90", options=["-lineinfo"]).origin == "disk"
    monkeypatch.chdir(shutil.copytree(".", "../there"))
    assert identity.compile(Path("k.cu"), arch="sm_90").origin == "disk"
    with pytest.raises(CacheMissError, match="they moved"):
        identity.compile(Path("k.cu"), arch="sm_90", options=["-lineinfo"])


def test_with_no_compiler_only_what_was_imported_is_served(fleet, monkeypatch):
    build()
    monkeypatch.setenv("IDENTITY_NO_COMPILER", "1")
    with pytest.raises(CacheMissError, match="not imported"):
        build()


def test_with_no_compiler_an_audit_names_the_one_that_built_the_bundle(ship):
    write({"k.cu": "#define V 1" + KERNEL})
    command = ("audit", "k.cu", "--arch", "sm_90", "--json")
    built = run(*command)
    ship()
    served = run(*command)
    assert served["compilers"] == built["compilers"]
    assert served["sources"][0]["artifact"] == built["sources"][0]["artifact"]


def test_with_no_compiler_nothing_is_rebuilt(ship):
    build()
    ship()
    with pytest.raises(ToolchainError, match="IDENTITY_NO_COMPILER"):
        build().rebuild()


def test_with_no_compiler_nvccs_builds_are_served(ship):
    write({"k.cu": '#include "v.h"' + KERNEL, "v.h": "#define V 1"})
    try:
        built = identity.compile(Path("k.cu"), arch="sm_90", compiler="nvcc")
    except ToolchainError:
        pytest.skip("needs nvcc")
    ship()
    assert identity.compile(Path("k.cu"), arch="sm_90", compiler="nvcc").data == built.data


@pytest.mark.gpu
def test_an_imported_cubin_runs_on_a_gpu_with_no_compiler(ship):
    source = '__device__ int out; extern "C" __global__ void k() { out = 7; }'
    identity.compile(source, arch=device.devices()[0].arch)
    ship()
    code = f"""
        module = identity.compile({source!r}).load()
        module["k"](grid=1, block=1)
        print(module.variable("out").read()[0], "libnvrtc" in open("/proc/self/maps").read())"""
    assert finish(start(code)) == "7 False"
