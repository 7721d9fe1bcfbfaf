"""Real build tools, set up as the manual says."""

import os
import shutil
from pathlib import Path

import pytest

from tests.integrations import support as programs
from tests.launcher.support import LEAN, WRAP, nvcc, run, stats
from tests.support import write

CMAKE = """
cmake_minimum_required(VERSION 3.20)
project(kernels LANGUAGES CXX)
set(CMAKE_CUDA_COMPILER_WORKS ON)
enable_language(CUDA)
add_library(kernels OBJECT k.cu)
target_include_directories(kernels PRIVATE inc)
target_include_directories(kernels SYSTEM PRIVATE sys)
set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES "80;90" POSITION_INDEPENDENT_CODE ON)
"""
INLINE = """
import json, sys, torch
from torch.utils.cpp_extension import load_inline

CUDA = '''
#include <ATen/core/Tensor.h>
#include <torch/library.h>
namespace {
__global__ void add(float* x) { x[threadIdx.x] += threadIdx.x; }
void ramp(at::Tensor x) { TORCH_CHECK(x.is_cuda()); add<<<1, x.numel()>>>(x.data_ptr<float>()); }
}
TORCH_LIBRARY(ours, m) { m.def("ramp", ramp); }
'''
load_inline("ours", "", CUDA, is_python_module=False, no_implicit_headers=True)
torch.ops.ours.ramp(x := torch.ones(4, device="cuda"))
print(json.dumps(x.tolist()))
"""


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("ninja")), reason="needs CMake")
def test_cmake_rebuilds_in_another_folder_from_hits_and_ninja_still_follows_headers():
    # CMake must link a program to know a compiler, which takes a whole toolkit.
    if not (compiler := shutil.which("nvcc")):
        pytest.skip("needs a toolkit")
    source = "#include <v.h>\n#include <s.h>\n__global__ void k(int* o) { *o = V + S; }"
    files = {"CMakeLists.txt": CMAKE, "k.cu": source, "inc/v.h": "#define V 1"}
    settings = (
        f"-DCMAKE_CUDA_COMPILER={compiler}",
        f"-DCMAKE_CUDA_COMPILER_LAUNCHER={';'.join(WRAP)}",
    )

    def build(top):
        said = run("ninja", "-C", f"{top}/build", IDENTITY_BASE_DIR=os.path.abspath(top)).stdout
        return Path(top, "build/CMakeFiles/kernels.dir/k.cu.o").read_bytes(), b"no work" in said

    for top in "one", "two":
        write(
            {f"{top}/{name}": text for name, text in (files | {"sys/s.h": "#define S 1"}).items()}
        )
        flags = "-DCMAKE_CUDA_FLAGS=-g -lineinfo"
        run("cmake", "-S", top, "-B", f"{top}/build", "-GNinja", flags, *settings)
    first, _ = build("one")
    assert [build("two"), build("two")] == [(first, False), (first, True)]
    assert (stats().misses, stats().hits["disk"], stats().uncached) == (1, 1, {})
    write({"two/sys/s.h": "#define S 2"})
    assert build("two")[0] != first


@pytest.mark.skipif(not shutil.which("ninja"), reason="needs ninja")
def test_install_sends_an_extension_through_the_launcher_unless_one_is_chosen(workdir):
    pytest.importorskip("torch")
    program = f"""
        import json, os, pathlib
        from torch.utils import cpp_extension as extension

        def build(folder):
            os.mkdir(folder := os.path.abspath(folder))
            pathlib.Path(source := f"{{folder}}/k.cu").write_text("auto f() {{ return __FILE__; }}")
            extension._write_ninja_file_and_compile_objects(
                [source], [f"{{folder}}/k.o"], [], [], {LEAN}, [], None, None, None, None,
                folder, False, True, False,
            )
            print(json.dumps("wrap" in pathlib.Path(folder, "build.ninja").read_text()))

        extension.CUDA_HOME = {os.path.dirname(os.path.dirname(nvcc()))!r}
        build("one"), build("two")
        os.environ["PYTORCH_NVCC"] = {nvcc()!r}
        build("three")
    """
    assert programs.run(workdir, program) == [True, True, False]
    assert (stats().misses, stats().hits["disk"], stats().uncached) == (1, 1, {})


@pytest.mark.gpu
def test_an_extension_that_is_built_from_hits_runs(workdir):
    pytest.importorskip("torch")
    for name in "one", "two":
        folder = workdir / name
        assert programs.run(folder, INLINE, TORCH_EXTENSIONS_DIR=str(folder)) == [[1, 2, 3, 4]]
    assert (stats().misses, stats().hits["disk"], stats().uncached) == (1, 1, {})
