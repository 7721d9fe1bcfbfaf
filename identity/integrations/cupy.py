"""CuPy compiles through our cache.

CuPy still chooses the options, links and loads. Only its disk cache, whose key leaves out the
user's headers, is switched off, and its one call to NVRTC is answered by us.
"""

import copy
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from typing import Any

from identity.cache import Artifact
from identity.cache.compiling.arguments import make_job
from identity.cache.compiling.compilation import Compilation
from identity.cache.local import store as stores
from identity.errors import CompileError, InputError, ToolchainError, warn
from identity.integrations import cupy_modules, cupy_uncached
from identity.integrations.loads import harmlessly, variant_of
from identity.patching import Unrecognised, replace, wrap
from identity.toolchain.discovery import REPRODUCIBLE, Found
from identity.toolchain.nvrtc import Nvrtc
from identity.toolchain.options import take

_KINDS = {"cubin": "cubin", "ptx": "ptx", "lto": "ltoir"}
_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\s*\([^)]*\)\s*)?(\w{1,100})")
# CuPy names a program after a temporary folder that it has removed, so nothing lies beside it.
_NOWHERE = "/nonexistent"
_NO_CACHE = SimpleNamespace(load=lambda *_: None, save=lambda *_: None)


class _Thread(threading.local):
    made: list[Artifact] | None = None  # a list while CuPy compiles a module that we can reproduce
    output: Any = None  # what one of CuPy's own compilers made last


_thread = _Thread()


def attach(cupy: Any, undo: ExitStack) -> None:
    compiler = cupy.cuda.compiler
    if cupy.cuda.runtime.is_hip:
        raise Unrecognised("it is built for ROCm")
    if not hasattr(compiler, "_kernel_cache_backend"):
        raise Unrecognised("CuPy 14.1 or later is needed")
    replace(undo, compiler, "_kernel_cache_backend", _NO_CACHE)
    wrap(undo, compiler, "_compile_module_with_cache", _compile_module, "source", "options")
    wrap(undo, compiler._NVRTCProgram, "compile", _compile, "self", "options", "log_stream")
    wrap(undo, compiler, "compile_using_nvcc", _compile_using_nvcc)
    cupy_modules.attach(cupy, undo)
    cupy_uncached.attach(cupy, undo)


def _compile_module(
    original: Callable[..., Any], source: str, options: tuple[str, ...] = (), **keywords: Any
) -> Any:
    jitify = keywords.get("jitify") or "-DCUPY_USE_JITIFY" in options
    cacheable = not jitify and keywords.get("backend", "nvrtc") == "nvrtc"
    made: list[Artifact] = []
    _thread.made, _thread.output = made if cacheable else None, None
    try:
        module = original(source, options, **keywords)
    finally:
        output, _thread.made, _thread.output = _thread.output, None, None
    if not isinstance(module, bytes):  # CuPy returns LTO-IR as bytes, without loading it.
        if made:
            cupy_modules.register(module, made[0], _own_folders())
        else:
            with harmlessly("CuPy"):
                variant = _variant(source, options, keywords)
                cupy_uncached.register(module, _name(source), output, variant)
    if not cacheable:
        _warn_uncached("it asks for Jitify" if jitify else "it asks for nvcc")
    return module


def _variant(source: str, options: Sequence[str], keywords: Mapping[str, Any]) -> str:
    """CuPy writes the types into the source, so only a header or the compiler is left to differ."""
    from cupy.cuda import Device

    folders, options = take(options, "-I", "--include-path")
    users = [folder for folder in folders if folder not in _own_folders()]
    chosen = [keywords.get(name) for name in ("arch", "backend", "jitify", "name_expressions")]
    return variant_of(source, options, users, chosen, Device().compute_capability)


def _name(source: str) -> str:
    return kernel[1] if (kernel := _KERNEL.search(source)) else "cupy"


def _compile_using_nvcc(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    _thread.output = original(*arguments, **keywords)
    return _thread.output


def _compile_uncached(original: Callable[..., Any], *arguments: Any) -> Any:
    compiled = original(*arguments)
    _thread.output = compiled[0]
    return compiled


def _compile(
    original: Callable[..., Any], program: Any, options: Sequence[str] = (), log_stream: Any = None
) -> Any:
    # CuPy compiles an empty program to learn NVRTC's version.
    if _thread.made is None or not program.src:
        return _compile_uncached(original, program, options, log_stream)
    try:
        artifact = _artifact(program, options)
    except (CompileError, InputError, ToolchainError) as error:
        reason = str(error).splitlines()[0]
    else:
        _thread.made.append(artifact)
        if log_stream is not None:
            log_stream.write(artifact.log)
        return artifact.data, dict(artifact.symbols) or None
    # For a wrong source, this raises CuPy's own error.
    compiled = _compile_uncached(original, program, options, log_stream)
    _warn_uncached(reason)
    return compiled


def _artifact(program: Any, options: Sequence[str]) -> Artifact:
    """As `compile` would, but with CuPy's NVRTC, and no folder that CuPy does not search."""
    if "--pch" in options:
        raise InputError("it asks for precompiled headers")
    if not _nvrtc().library.is_reproducible:
        raise InputError("its NVRTC is older than {}.{}".format(*REPRODUCIBLE))
    folders, options = take(options, "-I", "--include-path")
    users = max((n for n, path in enumerate(folders, 1) if path not in _own_folders()), default=0)
    tools = copy.copy(_nvrtc())
    tools.include_dirs = tuple(folders[users:])
    name = os.path.join(program.name and _NOWHERE, f"{_name(program.src)}.cu")
    kind, names = _KINDS[program.method], program.name_expressions or ()
    job = make_job(tools, program.src, name, None, kind, folders[:users], options, None, names)
    return Compilation(stores.for_compiling(), tools, job, {}).run(strict=None)


@cache
def _nvrtc() -> Nvrtc:
    from cuda import pathfinder

    # CuPy asks in just this way, and pathfinder gives one answer for the life of the process.
    path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    return Nvrtc(Found(path, "CuPy"), stores.for_compiling().hashes)


@cache
def _own_folders() -> frozenset[str]:
    """Those that CuPy adds to every compile: its own headers, its CCCL and the toolkit's."""
    from cupy._core.core import assemble_cupy_compiler_options

    return frozenset(take(assemble_cupy_compiler_options(()), "-I")[0])


def _warn_uncached(reason: str) -> None:
    message = (
        f"a kernel is left to CuPy's own compiler, as {reason}. Each process compiles it afresh, "
        "and sees no later edit of a header"
    )
    warn(message, once=message)
