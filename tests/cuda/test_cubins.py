"""One reader serves both a kernel's identity and `diff`, so the two cannot disagree."""

import pytest

import identity
from identity.audit.comparison.cubins import compare
from identity.cuda.cubins import identity_of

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
