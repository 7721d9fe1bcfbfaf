"""One reader serves both a kernel's identity and `diff`, so the two cannot disagree."""

import pytest

import identity
from identity.audit.comparison.cubins import compare
from identity.cuda.cubins import digest_of, identity_of
from tests.support import REPO

SOURCE = """
__constant__ float table[2] = {1, TABLE};
extern "C" __global__ void ATTRIBUTE k(float* o) {
    __shared__ float tile[TILE];
    tile[threadIdx.x] = *o * table[threadIdx.x];
    __syncthreads();
    *o = tile[1] + V;
}
"""
BOUNDS, CLUSTER = "__launch_bounds__({})", "__cluster_dims__({}, 1, 1)"


def cubin(arch, name="k.cu", above="", options=("-lineinfo",), **macros):
    macros = {"TABLE": 2, "TILE": 32, "V": 1, "ATTRIBUTE": "", **macros}
    defines = [f"-D{name}={value}" for name, value in macros.items()]
    source = above + SOURCE
    return identity.compile(source, name=name, arch=arch, options=[*defines, *options]).data


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_an_identity_does_not_depend_on_where_the_source_was(arch):
    first, moved = cubin(arch), cubin(arch, "/far/off/other.cu", "\n\n")
    assert first != moved
    assert identity_of(first) == identity_of(moved) == identity_of(cubin(arch, options=()))


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"V": 2}),
        ({}, {"TILE": 64}),
        ({}, {"TABLE": 3}),
        ({}, {"ATTRIBUTE": BOUNDS.format(128)}),
        ({"ATTRIBUTE": BOUNDS.format(256)}, {"ATTRIBUTE": BOUNDS.format(128)}),
        ({"ATTRIBUTE": CLUSTER.format(2)}, {"ATTRIBUTE": CLUSTER.format(4)}),
    ],
    ids=str,
)
def test_what_diff_says_matters_changes_the_identity(arch, before, after):
    a, b = cubin(arch, **before), cubin(arch, **after)
    assert any(change.matters for change in compare(a, b, "ab").changes)
    assert identity_of(a) != identity_of(b)


def recorded(name):
    return digest_of((REPO / "fixtures" / "cubins" / f"{name}.cubin").read_bytes())


@pytest.mark.parametrize("build", ["3.6-sm_80", "3.6-sm_90", "3.6-sm_100", "3.9-sm_100"])
def test_the_path_in_a_triton_assertion_does_not_count(build):
    assert recorded(f"triton-{build}-alice") == recorded(f"triton-{build}-bob")


def test_the_condition_and_the_message_of_a_triton_assertion_count():
    names = "alice", "condition", "message"
    assert len({recorded(f"triton-3.6-sm_90-{name}") for name in names}) == 3


def test_numbas_counters_do_not_count_and_an_edit_does():
    assert recorded("numba-first") == recorded("numba-later") != recorded("numba-edited")


ASSERTING = """
__device__ int table[3] = {1, 2, 3}, zeros[5];
__device__ char file[] = "data/a.h";
__device__ const char* words[4] = {"one", "two"};
extern "C" __global__ void k(int* o) {
    assert(o[0] < 5);
    printf("%d %s %s", table[o[1]] + zeros[o[2]]++, words[o[3]], file);
}
"""


def asserting(arch, path="/home/alice/k.cu", edit=("", "")):
    source = f'#line 1 "{path}"\n{ASSERTING.replace(*edit)}'
    data = identity.compile(source, arch=arch).data
    assert path.encode() in data
    return digest_of(data)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_the_path_in_a_cpp_assertion_does_not_count(arch):
    paths = "k.cu", "/home/alice/k.cu", "/home/bob/my project/that/is/much/further/down/other.cuh"
    assert len({asserting(arch, path) for path in paths}) == 1


def test_all_other_data_beside_an_assertion_counts():
    edits = [
        ("", ""),
        ("< 5", "< 6"),
        ("2, 3", "2, 4"),
        ("zeros[5]", "zeros[6]"),
        ("a.h", "b.h"),
        ('"two"', '"too"'),
        ('"one", "two"', '"one", 0, "two"'),
        ("%d", "%u"),
    ]
    assert len({asserting("sm_100", edit=edit) for edit in edits}) == len(edits)


def test_the_digests_of_earlier_releases_stand():
    plain = identity_of((REPO / "fixtures" / "graphs" / "kernel.cubin").read_bytes())
    asserts = identity_of((REPO / "fixtures/cubins/triton-3.6-sm_90-alice.cubin").read_bytes())
    assert plain.digest == "a60aea6e7b59a300a3eb07f04ae4c49269364f23613a4fa3b8dc3bb023625181"
    assert (
        asserts.former_digest == "763802a4a8d8dd4fb90a9caf5215b79993d720609874f286126130b14bf0a1f7"
    )
