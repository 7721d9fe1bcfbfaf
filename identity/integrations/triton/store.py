"""Triton compiles through our store.

`triton.compile` still does the work, and builds its own result. Only its two questions, "what is
the key?" and "what does the cache have?", are answered by us.
"""

import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import triton
from triton import knobs

from identity.cache import described
from identity.errors import IdentityError
from identity.findings import Finding
from identity.integrations.triton import files, keys
from identity.integrations.triton.reads import Unbounded
from identity.patching import Unrecognised, replace, wrap

# A key is only as good as our list of what a release reads, so each new one has to be looked at.
_OLDEST, _NEWEST = (3, 6), (3, 9)

is_attached = False


class _Cache:
    """Stands in for Triton's cache manager during one compile."""

    def __init__(
        self,
        preimage: str | None,
        place: Callable[[Mapping[str, bytes]], dict[str, str]],
        stored: Mapping[str, bytes] | None = None,
    ) -> None:
        self.preimage, self._place, self._stored = preimage, place, stored
        self.outputs: dict[str, bytes] = {}

    def get_group(self, _: str) -> dict[str, str] | None:
        return self._place(self._stored) if self._stored else None

    def put(self, data: object, name: str, binary: bool = True) -> str:
        self.outputs[name] = data if isinstance(data, bytes) else str(data).encode()
        return self.get_file(name)

    def get_file(self, name: str) -> str:
        return self._place({name: self.outputs[name]})[name]

    def put_group(self, *_: object) -> None:
        """An entry of the store is the group."""


class _Thread(threading.local):
    cache: _Cache | None = None


_thread = _Thread()


def attach(_: Any, undo: ExitStack) -> None:
    release = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))
    if not _OLDEST <= release <= _NEWEST:
        raise Unrecognised("its kernels are cached for {}.{} to {}.{}".format(*_OLDEST, *_NEWEST))
    compiler = sys.modules["triton.compiler.compiler"]
    wrap(undo, compiler, "get_cache_key", _key, "src")
    wrap(undo, compiler, "get_cache_manager", _manager, "key")
    wrap(undo, compiler, "compile", _compile, "src", "target", "options", "_env_vars")
    for module in triton, triton.compiler:
        replace(undo, module, "compile", compiler.compile)
    if backend := sys.modules.get("triton.backends.nvidia.compiler"):
        replace(undo, backend, "tempfile", files.TemporaryFiles())
    replace(undo, sys.modules[__name__], "is_attached", True)


def _key(original: Callable[..., str], *arguments: Any, **keywords: Any) -> str:
    if _thread.cache is None:
        return original(*arguments, **keywords)
    # A kernel that we cannot cache must not be mistaken for the one in Triton's own cache.
    return _thread.cache.preimage or f"uncached-{original(*arguments, **keywords)}"


def _manager(original: Callable[[str], Any], key: str) -> Any:
    return _thread.cache or original(key)


def _compile(
    original: Callable[..., Any],
    src: Any,
    target: Any = None,
    options: Mapping[str, Any] | None = None,
    _env_vars: Mapping[str, str] | None = None,
) -> Any:
    def compile_with(cache: _Cache | None) -> Any:
        outer, _thread.cache = _thread.cache, cache
        try:
            return original(src, target, options, _env_vars)
        finally:
            _thread.cache = outer

    def uncached() -> Any:
        return compile_with(_Cache(None, partial(files.write, files.new_folder())))

    target = target or triton.runtime.driver.active.get_current_target()
    is_source = isinstance(src, triton.compiler.ASTSource)
    if getattr(target, "backend", None) != "cuda" or not (is_source or isinstance(src, str)):
        return compile_with(None)
    if knobs.compilation.always_compile or knobs.compilation.dump_ir:
        return uncached()
    if is_source:
        src.hash()  # Triton checks the kernel's globals here, and raises only the first time.
    name = src.name if is_source else os.path.basename(src)
    describe = partial(keys.of_kernel, src, target, options or {}, _env_vars)
    try:
        inputs = describe()
    except IdentityError:
        raise
    except Exception as error:
        kernel = uncached()  # If the arguments are at fault, Triton says so in its own words.
        described.refuse(name, _finding(name, src if is_source else None, error))
        return kernel

    place = partial(files.place, described.key_of(name, inputs))
    cache_with = partial(_Cache, described.preimage(name, inputs), place)
    compiled = []

    def build() -> Mapping[str, bytes]:
        compiled.append(compile_with(cache := cache_with()))
        return cache.outputs

    def is_current() -> bool:
        with suppress(Exception):
            return describe() == inputs
        return False

    outputs = described.get_or_build(name, inputs, build, is_current)
    return compiled[0] if compiled else compile_with(cache_with(outputs))


def _finding(name: str, source: Any, error: Exception) -> Finding:
    code = source and source.fn.fn.__code__
    cause = str(error) if isinstance(error, Unbounded) else repr(error)
    return Finding(
        "triton-unbounded",
        f"{name} depends on what no key can hold: {cause}",
        code and code.co_filename,
        code and code.co_firstlineno,
        remedy="Pass that value to the kernel as a tl.constexpr argument.",
    )
