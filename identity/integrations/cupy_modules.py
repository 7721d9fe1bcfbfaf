"""The modules that CuPy has loaded, and its memory of them, which goes by source text alone.

A kernel object that is made after a header was edited gets the new code. One that is in use keeps
its own, since a module holds state, such as a `__constant__` table that the program has filled.
"""

import gc
import threading
from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial
from typing import Any

from identity.cache import Artifact
from identity.cache.local.witness import Witness, witness
from identity.errors import warn
from identity.headers.manifest import Manifest, Reader
from identity.patching import Unrecognised, replace, wrap
from identity.runtime import registry
from identity.runtime.registry import Loaded, Loader


class _Module:
    def __init__(self, module: Any, artifact: Artifact, installed: Container[str]) -> None:
        self.module = module
        self.artifact = artifact
        assert artifact.inputs
        manifest = artifact.inputs.manifest

        # Programs ask in their inner loops, so the hundreds of installed headers are not looked at.
        def is_users(name: str) -> bool:
            return artifact.roots[int(name.partition(":")[0])] not in installed

        files = {name: sha256 for name, sha256 in manifest.files.items() if is_users(name)}
        self._headers = Manifest(files, tuple(filter(is_users, manifest.absent)), {})
        self._witness: Witness | None = None

    def is_current(self) -> bool:
        if self._witness and self._witness.holds():
            return True
        reader = Reader(self.artifact.roots)
        # We call this only to make it read the files. Its verdict counts aliases, which we dropped.
        reader.confirms(self._headers)
        now = reader.manifest()
        current = (now.files, now.absent) == (self._headers.files, self._headers.absent)
        self._witness = witness(reader) if current else None
        return current


class _Thread(threading.local):
    pinned: Any = None  # the module of the RawModule whose `get_function` is running


_thread = _Thread()
# This maps a module or function that CuPy remembers to the one that has replaced it.
_newest: dict[Any, Any] = {}


def attach(cupy: Any, undo: ExitStack) -> None:
    core, plain = cupy._core, cupy.RawModule
    for owner, name, may_change in [
        (core.raw, "_get_raw_module", partial(_is_unshared, plain)),
        (core._kernel, "_get_elementwise_kernel", None),
        (core._reduction, "_ReductionKernel_get_cached_function", None),
    ]:
        if not hasattr(getattr(owner, name), "__wrapped__"):
            raise Unrecognised(f"{name} is not memoised")
        wrap(undo, owner, name, partial(_current, may_change))
    replace(undo, cupy, "RawModule", _pinning(plain))
    undo.callback(registry.forget, Loader.CUPY)
    undo.callback(_newest.clear)


def register(module: Any, artifact: Artifact, installed: Container[str]) -> None:
    owner = _Module(module, artifact, installed)
    registry.add(module.ptr, Loaded(Loader.CUPY, artifact.identity, artifact, owner))


def _current(
    may_change: Callable[[str], bool] | None, memoised: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    """The module or function that CuPy remembers, unless a header has been edited since."""
    if _thread.pinned:
        return _thread.pinned
    first = memoised(*arguments, **keywords)
    newest = _newest.get(first, first)
    loaded = registry.get(getattr(newest, "module", newest).ptr, Loader.CUPY)
    edited = loaded and loaded.artifact and not loaded.owner.is_current()
    if edited and (not may_change or may_change(arguments[0])):
        newest = _newest[first] = memoised.__wrapped__(*arguments, **keywords)
    return newest


def _is_unshared(plain: Any, source: str) -> bool:
    if not any(type(held) is plain and held.code == source for held in gc.get_objects()):
        return True
    warn(
        "a header was edited, but its kernels keep their code while a RawModule that install() "
        "does not cover uses it; call install() before importing that name",
        once=("RawModule", source),
    )
    return False


def _pinning(plain: Any) -> type:
    """A RawModule class that keeps its module. CuPy's own looks it up by source on every call."""
    from cupy.cuda.runtime import getDevice

    class SameClass(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(plain if cls is RawModule else cls, instance)

    class RawModule(plain, metaclass=SameClass):  # type: ignore[misc]
        __doc__, __module__, __qualname__ = plain.__doc__, "cupy", "RawModule"
        __slots__ = ("_modules",)  # This is a slot, because a __dict__ would be pickled.

        def _module(self, log_stream: Any = None) -> Any:
            if log_stream is not None:  # CuPy makes a separate module for each log.
                return super()._module(log_stream)
            modules = self._modules = getattr(self, "_modules", {})
            if (device := getDevice()) not in modules:
                modules[device] = super()._module()
            return modules[device]

        def get_function(self, name: str) -> Any:
            _thread.pinned = self._module()
            try:
                return super().get_function(name)
            finally:
                _thread.pinned = None

    return RawModule
