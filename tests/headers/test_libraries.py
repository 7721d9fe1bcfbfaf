"""The libraries that kernels really use are cacheable, and stay so when they move."""

import importlib.util
import os
import shutil

import pytest

import identity
from tests.headers.support import analyse, tools, write
from tests.support import KERNEL

LIBRARIES = [
    *("cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h", "mma.h", "cooperative_groups/reduce.h"),
    *("cub/block/block_reduce.cuh", "cub/block/block_radix_sort.cuh"),
    *("thrust/tuple.h", "thrust/iterator/counting_iterator.h"),
    *("cuda/std/atomic", "cuda/std/complex", "cuda/barrier", "cuda/ptx"),
]
SOURCE = "".join(f"#include <{name}>\n" for name in ["cooperative_groups.h", *LIBRARIES])


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_the_toolkit_libraries_hit_from_a_moved_checkout(compiler, workdir):
    tools(compiler)
    write(workdir, {"one/k.cu": SOURCE + '#include "v.h"' + KERNEL, "one/v.h": "#define V 1"})
    first = identity.compile(workdir / "one/k.cu", arch="sm_90", compiler=compiler)
    shutil.move("one", "moved")
    again = identity.compile(workdir / "moved/k.cu", arch="sm_90", compiler=compiler)
    assert first.findings == ()
    assert (again.key, again.origin == "compiled") == (first.key, False)


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_cccl_in_a_folder_of_the_users_is_still_the_toolkits(compiler, workdir):
    (workdir / "bundled").mkdir()
    for folder in tools(compiler).include_dirs:
        for name in ("cub", "cuda", "nv", "thrust"):
            if os.path.isdir(f"{folder}/{name}"):
                shutil.copytree(f"{folder}/{name}", f"bundled/{name}", dirs_exist_ok=True)
    assert analyse(SOURCE, compiler, include_dirs=["bundled"])[0][:2] == ((), False)


def test_a_folder_of_the_users_is_not_cccl_by_its_name_alone(workdir):
    write(workdir, {"inc/cuda/mine.h": "int a = sizeof(__FILE__);"})
    assert analyse("#include <cuda/mine.h>", include_dirs=["inc"])[0][:2] == ((), True)


def test_cute_is_analysed_without_a_finding():
    if not (spec := importlib.util.find_spec("cutlass_library")):
        pytest.skip("needs nvidia-cutlass")
    (package,) = spec.submodule_search_locations
    folders = [f"{package}/source/include"]
    analysis, reader = analyse("#include <cute/tensor.hpp>", include_dirs=folders)
    assert analysis[:2] == ((), False)
    assert "1:cute/layout.hpp" in reader.manifest().files


def test_macros_with_the_letters_of_a_clock_do_not_exhaust_the_analyser():
    macros = "#define SIZE (D * A * T * E)\n#define BK (I * M)\n#define TILE (B * K)\n"
    assert analyse(macros + SOURCE)[0][:2] == ((), False)
