"""Kernels on real libraries are cached, with no finding."""

import re
import shutil
from importlib import metadata

import pytest

import identity
from tests.headers.support import tools
from tests.support import REPO, forget, write

VARIADIC = re.compile(r"class\.\.\. _Tp>(\s+struct tuple_(size|element);)")
CUTE = """
#include <cute/tensor.hpp>

extern "C" __global__ void transpose(const float* in, float* out) {
    using namespace cute;
    auto from = make_tensor(make_gmem_ptr(in), Layout<Shape<_8, _4>, Stride<_4, _1>>{});
    auto to = make_tensor(make_gmem_ptr(out), Layout<Shape<_8, _4>, Stride<_1, _8>>{});
    to(threadIdx.x) = from(threadIdx.x);
}
"""


@pytest.mark.parametrize("name", sorted(path.name for path in REPO.glob("examples/*.cu")))
def test_an_example_is_served_even_to_a_moved_checkout(name, tmp_path):
    first = identity.compile(REPO / "examples" / name, arch="sm_90")
    moved = shutil.copytree(REPO / "examples", tmp_path / "moved")
    second = identity.compile(moved / name, arch="sm_90")
    assert (first.findings, second.origin, second.data) == ((), "disk", first.data)


def test_a_cute_kernel_is_served(tmp_path):
    try:
        include = metadata.distribution("nvidia-cutlass").locate_file(
            "cutlass_library/source/include"
        )
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cutlass")
    # CuTe 4.2 declares these two as variadic, as CUDA 12's CCCL does. Newer ones reject that.
    newer = not tools("nvrtc").compiler.version.startswith("12.")
    for header in include.glob("cute/**/*.hpp") if newer else ():
        mended, count = VARIADIC.subn(r"class _Tp>\1", header.read_text())
        if count:
            write({tmp_path / header.relative_to(include): mended})
    folders = [tmp_path, include]
    keywords = {"arch": "sm_90", "include_dirs": folders, "options": ["-default-device"]}
    first = identity.compile(CUTE, **keywords)
    forget()
    second = identity.compile(CUTE, **keywords)
    assert (first.findings, second.origin, second.data) == ((), "disk", first.data)
    assert "2:cute/layout.hpp" in second.inputs.manifest.files
