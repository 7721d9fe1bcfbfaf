"""Which library a kernel came from, with real libraries."""

import ctypes
import hashlib
import shutil
import subprocess
from pathlib import Path

import pytest

from identity import libraries
from identity.cache.local.store import Store
from identity.integrations import library_kernels
from tests.support import let_files_settle


@pytest.fixture
def load(workdir):
    """Maps a library for one test only, since a later audit of this process would report it."""
    loaded = []
    yield lambda name: loaded.append(ctypes.CDLL(str(workdir / name)))
    for library in loaded:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
    assert str(workdir) not in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_kernel_belongs_to_the_one_library_that_names_it(load, store_dir, monkeypatch):
    own, shared = "a_kernel_that_only_one_library_has", "a_kernel_that_two_libraries_have"
    for library, kernels in {"libone": [own, shared, "scale"], "libtwo": [shared]}.items():
        Path("k.cu").write_text("".join(f'extern "C" __global__ void {k}() {{}}' for k in kernels))
        command = ["nvcc", "-shared", "-Xcompiler=-fPIC", "k.cu", "-o", f"{library}.so.1"]
        subprocess.run(command, check=True)
        load(f"{library}.so.1")
    let_files_settle()

    symbols = [own, shared, "scale", "a_kernel_that_no_library_has_at_all"]
    homes = library_kernels.homes(symbols, Store(str(store_dir)))
    assert [home and home.name for home in homes.values()] == ["libone", None, None, None]
    assert homes[own].sha256 == hashlib.sha256(Path("libone.so.1").read_bytes()).hexdigest()

    monkeypatch.delattr(library_kernels, "_search")
    monkeypatch.delattr(hashlib, "file_digest")
    assert library_kernels.homes(symbols, Store(str(store_dir))) == homes


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_kernel_that_is_compiled_at_run_time_belongs_to_the_library_with_its_source(
    load, workdir, store_dir, monkeypatch
):
    Path("library.cpp").write_text("""
    __attribute__((section(".nv_fatbin"))) char code[] = "device code";
    namespace at::native { char erfcx_name[1], mul_name[1], prod_name[1], i0e_name[1]; }
    const char* source = "template <typename T> T erfcx(T x); T scale(T x);";
    """)
    subprocess.run(["g++", "-shared", "-fPIC", "library.cpp", "-o", "libtorch_cuda.so"], check=True)
    torch, cudnn = "libtorch_cuda", "libcudnn_engines_runtime_compiled"
    shutil.copy(f"{torch}.so", f"{cudnn}.so")
    for name in torch, cudnn:
        load(f"{name}.so")
    ours = [file for file in libraries.mapped() if file.path.startswith(str(workdir))]
    monkeypatch.setattr(libraries, "mapped", lambda: ours)
    expected = {
        "erfcx_kernel": torch,
        "erfcx_vectorized4_kernel": torch,
        "mul_kernel_kernel": torch,
        "calc_i0e_vectorized8_kernel": torch,
        "reduction_prod_kernel": torch,
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_kernel0_0": cudnn,
        "_ZN5cudnn6fusion28compute_dot_do_o_specializedILb1ELi64EEEvPKv": cudnn,
        "scale_kernel": None,
        "scale_vectorized4_kernel": None,
        "mul_kernel": None,
        "reduction_scale_kernel": None,
    }
    homes = library_kernels.homes(list(expected), Store(str(store_dir)))
    assert {symbol: home and home.name for symbol, home in homes.items()} == expected
