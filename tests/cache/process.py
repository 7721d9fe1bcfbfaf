"""The state of a process, and bare NVRTC in a new one."""

import contextlib
import ctypes
import os
import pickle
import struct
import subprocess
import sys
from pathlib import Path

from identity import toolchain
from identity.cache.local import store

_BARE = """
import os, pickle, sys
from ctypes import CDLL, byref, c_char_p, c_size_t, c_void_p, create_string_buffer

libraries, source, name, headers, options, kind = pickle.load(sys.stdin.buffer)
*_, nvrtc = map(CDLL, libraries)
array = lambda texts: (c_char_p * len(texts))(*map(os.fsencode, texts))
program, size = c_void_p(), c_size_t()
texts = len(headers), array(headers.values()), array(headers)
nvrtc.nvrtcCreateProgram(byref(program), source.encode(), os.fsencode(name), *texts)
nvrtc.nvrtcCompileProgram(program, len(options), array(options))

def get(what):
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer := create_string_buffer(size.value))
    return buffer.raw.removesuffix(b"\\0") if what in ("PTX", "ProgramLog") else buffer.raw

pickle.dump((get(kind), get("ProgramLog").decode()), sys.stdout.buffer)
"""


def bare_nvrtc(source, *, seed, name, arch, kind, include_dirs, options, headers, compiler):
    """The bytes and the log, for arguments as `identity.compile` takes them."""
    tools = toolchain.select(compiler, store.current().hashes)
    if isinstance(source, Path):
        source, name = source.read_text(), str(source)
    options = [f"-arch={arch}", "--no-cache", f"--frandom-seed={seed}", *options]
    options += [f"-I{folder}" for folder in (*include_dirs, *tools.include_dirs)]
    options += ["-dlto"] * (kind == "ltoir")
    request = tools.library.paths(), source, name or "kernel.cu", headers, options, kind.upper()
    command = [sys.executable, "-ISc", _BARE]
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps(request)))


@contextlib.contextmanager
def floating_point_mode(mode):
    """Flushes denormals to zero, as torch.set_flush_denormal does, or rounds upward."""
    libm, saved = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(32)
    libm.fegetenv(saved)
    # These are the place and the bits of MXCSR in glibc's fenv_t, or those of Arm's FPCR.
    is_x86 = os.uname().machine == "x86_64"
    at, flush, upward = (28, 0x8040, 0x4000) if is_x86 else (0, 1 << 24, 1 << 22)
    changed = ctypes.create_string_buffer(saved.raw, 32)
    bits = {None: 0, "flush": flush, "upward": upward}[mode]
    struct.pack_into("I", changed, at, struct.unpack_from("I", saved, at)[0] | bits)
    libm.fesetenv(changed)
    try:
        yield
    finally:
        libm.fesetenv(saved)
