"""Every variable that a compiler asks for is in the key, or known to be harmless, or withheld.

A compiler's environment is closed, so a new variable cannot make a hit stale. But a user who sets
it would not get what the bare compiler gives. When a release adds one, try it, and sort it here.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from identity.toolchain import confinement, nvcc, nvrtc, tileiras
from tests.headers.support import tools
from tests.support import REPO, build, value

INTERPOSER = r"""
#include <fcntl.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>
extern char** environ;
// An allocator calls this as it starts, so it must not allocate.
char* getenv(const char* name) {
    size_t size = strlen(name);
    int log = open(LOG, O_WRONLY | O_APPEND | O_CREAT, 0600);
    writev(log, (struct iovec[]){{(char*)name, size}, {"\n", 1}}, 2);
    close(log);
    for (char** entry = environ; entry && *entry; entry++)
        if (!strncmp(*entry, name, size) && (*entry)[size] == '=') return *entry + size + 1;
    return 0;
}
char* secure_getenv(const char* name) { return getenv(name); }
"""
# We choose these two for each compile. $PWD is in the key where it reaches the output.
CHOSEN = {"PWD", "TMPDIR"}
_SHARED = """
    AS_SECURE_LOG_FILE CAN_FINALIZE_DEBUG DUMP_KNOBS_TO_FILE EDG_BASE EDG_MODULES_PATH MAKEFLAGS
    FINALIZER_CUBIE LIBNVVM_DISABLE_CONCURRENT_API LLVM_IGNORED_ENV_VAR NVVM_IR_VER_CHK bar
    OPENSSL_ia32cap GLIBCXX_TUNABLES
"""
WITHHELD = {
    "nvrtc": f"""{_SHARED}
        NVRTCWIZ NVRTC_APPEND_FLAGS NVRTC_DISABLE_CONCURRENT_NVVM NVRTC_INTERNAL_GLOBAL_LOCK
    """,
    "tileiras": f"""{_SHARED}
        CUDA_HOME CUDA_PATH CUDA_ROOT FINALIZER_USE_LEGACY_ELF_BUILDER LLVM_OVERRIDE_PRODUCER TEMP
        TEMPDIR TMP
    """,
    "nvcc": f"""{_SHARED}
        BINUTILS_ROOT CICC_PATH CUDAFE_FLAGS DEPENDENCIES_OUTPUT FINALIZER_USE_LEGACY_ELF_BUILDER
        G++_ROOT GCC_COMPARE_DEBUG GCC_EXTRA_DIAGNOSTIC_OUTPUT GCC_ROOT INCLUDES LIBRARIES LPATH
        LIBRARY_PATH LLVMC_FLAGS LLVMDIS_FLAGS LLVM_OVERRIDE_PRODUCER MALLOC_CONF NOCOLOR
        NVDISASM_FLAGS NVLINK_FLAGS NVVMCCWIZ NVVMIR_LIBRARY_DIR NVVM_FLAGS NV_NVVM_VERSION
        PTXAS_FLAGS SUNPRO_DEPENDENCIES SYSTEM_INCLUDES TEMP TEMPDIR TERM TMP TOP USR_INCLUDE _HERE_
        _SPACE_ _TARGET_DIR_ _TARGET_SIZE_ NVASM_FLAGS OCG_FLAGS compiler-bindir
    """,
}


@pytest.fixture
def spy(workdir):
    """Runs a command, and gives the names that it and its children ask for."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", "spy.so", f'-DLOG="{workdir}/log"']
    subprocess.run(command, input=INTERPOSER, text=True, check=True)

    def run(*command):
        environment = {"PATH": os.environ["PATH"], "LD_PRELOAD": f"{workdir}/spy.so"}
        subprocess.run(command, env=environment, check=True, timeout=60)
        return set(Path("log").read_text().split())

    return run


def unsorted(names, keyed, compiler):
    return sorted(names - {*keyed, *CHOSEN, *confinement.PASSED_ON, *WITHHELD[compiler].split()})


def test_nvrtc_reads_no_unknown_variable(spy):
    code = """if True:
        import ctypes, os, runpy, sys
        answer = runpy.run_path(sys.argv[1])["answer"]
        os.truncate("log", 0)  # Python has asked for its own by now.
        *_, nvrtc = map(ctypes.CDLL, sys.argv[2:])
        for options in (b"-arch=sm_90 -G", b"-arch=sm_100 --split-compile=2", b"-arch=sm_90 -dlto"):
            words = [b"--no-cache", *options.split()]
            assert answer(nvrtc, (b"__global__ void k() {}", b"k.cu", {}, words, [], []))[0] == 0
    """
    worker = REPO / "identity/toolchain/nvrtc/worker.py"
    names = spy(sys.executable, "-ISc", code, worker, *tools().library.paths())
    assert {"PWD", "LLVM_OVERRIDE_PRODUCER"} <= names
    assert unsorted(names, nvrtc.VARIABLES, "nvrtc") == []


def test_tileiras_reads_no_unknown_variable(spy):
    path = tools("tileiras").compiler.parts[0].path
    Path("k.tilebc").write_bytes(tileiras._MAGIC + bytes([13, 1, 0, 0]) + tileiras._PROBE_KERNEL)
    names = spy(path, "--gpu-name=sm_100", "k.tilebc", "-o", "k.cubin")
    assert "TMPDIR" in names
    assert unsorted(names, (), "tileiras") == []


def test_nvcc_reads_no_unknown_variable(spy):
    Path("k.cu").write_text("__global__ void k() {}")
    names = spy(tools("nvcc").compiler.parts[0].path, "-fatbin", "-arch=sm_100", "-G", "k.cu")
    assert {"CPATH", "NVCC_APPEND_FLAGS"} <= names
    assert unsorted(names, nvcc.VARIABLES, "nvcc") == []


def test_a_withheld_variable_does_not_reach_the_compiler(workdir, monkeypatch):
    tools("nvcc")
    monkeypatch.setenv("INCLUDES", "-DV=2")
    assert value(build("#ifndef V\n#define V 1\n#endif", compiler="nvcc")) == 1
