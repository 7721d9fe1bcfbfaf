import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import identity
from identity.audit.comparison import cubins
from identity.errors import InputError, ToolchainError
from tests.audit.support import run

SOURCE = """
__device__ int factor = G;
__device__ __noinline__ int scaled(int x) { return x * factor; }
extern "C" __global__ void first(int* o) {
    __shared__ int tile[TILE];
    tile[threadIdx.x] = scaled(*o);
    __syncthreads();
    printf("%d", tile[1]);
}
extern "C" __global__ void __launch_bounds__(BOUND) second(float* o) { *o = V; }
"""


def cubin(*options, arch="sm_90", **macros):
    macros = {"G": 3, "TILE": 32, "V": 1, "BOUND": 256, **macros}
    defines = [f"-D{name}={value}" for name, value in macros.items()]
    return identity.compile(SOURCE, arch=arch, options=[*defines, *options]).data


def compare(before, after):
    return cubins.compare(before, after, ("a", "b"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_line_info_is_only_debug_data_and_hides_no_change_of_code(arch):
    plain = cubin(arch=arch)
    result = compare(plain, cubin("-lineinfo", arch=arch))
    assert [change.subject for change in result.changes if change.matters] == []
    assert (result.same, result.only_debug) == (False, True)
    edited = compare(plain, cubin("-lineinfo", arch=arch, V=2))
    assert (edited.kernels, edited.only_debug) == (("second",), False)


@pytest.mark.parametrize(
    ("change", "section", "kernels"),
    [
        ({"V": 2}, ".text.second", ("second",)),
        ({"TILE": 64}, ".nv.shared.first", ("first",)),
        ({"BOUND": 128}, ".nv.info.second", ("second",)),
        ({"G": 4}, ".nv.global.init", ()),
    ],
)
def test_the_section_and_kernel_that_differ_are_named(change, section, kernels):
    result = compare(cubin(), cubin(**change))
    assert section in [change.subject for change in result.changes if change.matters]
    assert (result.kernels, result.only_debug) == (kernels, False)


def test_the_names_that_nvcc_gives_to_statics_are_no_difference():
    source = "namespace s { static __device__ int n; } __global__ void k(int* o) { *o = s::n++; }"
    try:
        built = [
            identity.compile(source, arch="sm_90", compiler="nvcc", options=options).data
            for options in ([], ["-lineinfo"])
        ]
    except ToolchainError:
        pytest.skip("needs nvcc")
    assert compare(*built).only_debug


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_other_targets_are_named(arch):
    assert compare(cubin(), cubin(arch=arch)).verdict.endswith(f"targets, sm_90 and {arch}.")


def test_a_debug_build_is_other_code():
    assert not compare(cubin(), cubin("-G")).only_debug


def test_a_damaged_cubin_is_refused_or_different_but_never_the_same():
    whole = cubin()

    @given(st.integers(0, len(whole) - 1), st.integers(1, 255), st.booleans())
    def check(at, flip, cut):
        damaged = whole[:at] if cut else whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :]
        try:
            assert not compare(whole, damaged).same
        except InputError as error:
            assert str(error).startswith("b is ")

    check()


def test_the_command_takes_two_cubins(workdir):
    Path("a.cubin").write_bytes(cubin())
    Path("b.cubin").write_bytes(cubin(V=2))
    assert "byte for byte" in run("diff", "a.cubin", "a.cubin")
    assert "1 kernel differs: second" in run(
        "diff", "a.cubin", "b.cubin", "--html", "d.html", status=1
    )
    assert ".text.second" in Path("d.html").read_text()
    assert "not a cubin" in run("diff", "a.cubin", sys.executable, status=2)
    assert "one other cubin" in run("diff", "a.cubin", "d.html", status=2)
