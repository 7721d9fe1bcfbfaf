"""Which library a kernel came from, with real libraries."""

import ctypes
import hashlib
import shutil
import subprocess
from pathlib import Path

import pytest

from identity.cache.local.store import Store
from identity.integrations import library_kernels
from tests.support import let_files_settle


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_kernel_belongs_to_the_one_library_that_names_it(workdir, store_dir, monkeypatch):
    own, shared = "a_kernel_that_only_one_library_has", "a_kernel_that_two_libraries_have"
    for library, kernels in {"libone": [own, shared, "scale"], "libtwo": [shared]}.items():
        Path("k.cu").write_text("".join(f'extern "C" __global__ void {k}() {{}}' for k in kernels))
        command = ["nvcc", "-shared", "-Xcompiler=-fPIC", "k.cu", "-o", f"{library}.so.1"]
        subprocess.run(command, check=True)
        ctypes.CDLL(f"{workdir}/{library}.so.1")
    let_files_settle()

    symbols = [own, shared, "scale", "a_kernel_that_no_library_has_at_all"]
    homes = library_kernels.homes(symbols, Store(str(store_dir)))
    assert [home and home.name for home in homes.values()] == ["libone", None, None, None]
    assert homes[own].sha256 == hashlib.sha256(Path("libone.so.1").read_bytes()).hexdigest()

    monkeypatch.delattr(library_kernels, "_search")
    monkeypatch.delattr(hashlib, "file_digest")
    assert library_kernels.homes(symbols, Store(str(store_dir))) == homes
