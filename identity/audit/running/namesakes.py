"""Modules beside the script that have the name of one of ours, such as attrs.py or platform.py.

We start before the script, so its `import platform` would find the one that we loaded, and our
later `import cuda` would run its cuda.py. Where there is such a module, each side gets its own.
"""

import builtins
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

_PACKAGE = os.path.abspath(f"{__file__}/../../..") + os.sep
# We import these only when they are needed, which is after the script has started.
_IMPORTED_LATER = ("cryptography", "cuda", "elftools", "fsspec", "msgpack", "packaging")
# A worker that multiprocessing spawns is given the script's folder only after we have started.
_INHERITED = "_IDENTITY_RUN_FOLDER"


def keep_apart(loaded_by_python: Collection[str], on_path: Collection[str]) -> None:
    """Call this last before the script. It changes nothing unless there is such a module.

    `on_path` has the project's folders that PYTHONPATH names. They must be off `sys.path` for now.
    """
    is_spawned = sys.argv[:1] == ["-c"] and "from multiprocessing" in " ".join(sys.orig_argv)
    first = (is_spawned and os.environ.get(_INHERITED)) or _folder_of_script()
    folders = [*filter(None, [first, *on_path])]
    ours = {name.partition(".")[0] for name in sys.modules}.union(_IMPORTED_LATER)
    specs = {
        name: spec
        for name in ours.difference(loaded_by_python)
        if (theirs := _file_of(name, folders))
        and (spec := find_spec(name))
        and spec.origin not in ("built-in", "frozen")  # Python never looks further for these.
        and os.path.realpath(spec.origin or "") != os.path.realpath(theirs)
    }
    if specs:
        os.environ[_INHERITED] = folders[0]
        builtins.__import__ = _Imports(specs, folders, builtins.__import__)


def _folder_of_script() -> str | None:
    """The folder that Python is about to put first on the path."""
    script = "".join(sys.argv[:1])
    if script in ("", "-", "-c", "-m"):
        with contextlib.suppress(OSError):  # The working directory may have been removed.
            return None if sys.flags.safe_path else os.getcwd()
        return None
    if os.path.isdir(script):
        return os.path.abspath(script)
    return None if sys.flags.safe_path else os.path.dirname(os.path.realpath(script))


def _file_of(name: str, folders: list[str]) -> str | None:
    """A plain folder has no file, and never hides a module."""
    *packages, last = name.split(".")
    spec = PathFinder.find_spec(last, [os.path.join(folder, *packages) for folder in folders])
    return spec.origin if spec else None


class _Imports:
    """Stands in for `__import__`. Our modules are in `sys.modules` only while we import them."""

    def __init__(
        self,
        specs: Mapping[str, ModuleSpec],
        folders: list[str],
        original: Callable[..., ModuleType],
    ) -> None:
        self._specs, self._folders, self._original = specs, folders, original
        self._thread, self._lock = threading.local(), threading.RLock()
        self._aside = self._take_out()

    def __call__(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Collection[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        depth, top = getattr(self._thread, "depth", 0), name.partition(".")[0]
        if not (depth or str((globals or {}).get("__file__")).startswith(_PACKAGE)):
            return self._original(name, globals, locals, fromlist, level)
        self._thread.depth = depth + 1  # What our imports import is ours too.
        try:
            if level or top not in self._specs:
                return self._original(name, globals, locals, fromlist, level)
            with self._lock, self._swapped():
                if top not in sys.modules:
                    _load(self._specs[top])
                return self._original(name, globals, locals, fromlist, level)
        finally:
            self._thread.depth = depth

    @contextlib.contextmanager
    def _swapped(self) -> Iterator[None]:
        if getattr(self._thread, "is_swapped", False):
            yield
            return
        theirs = self._take_out()
        sys.modules.update(self._aside)
        self._thread.is_swapped = True
        try:
            yield
        finally:
            self._thread.is_swapped = False
            self._aside = self._take_out()
            sys.modules.update(theirs)

    def _take_out(self) -> dict[str, ModuleType]:
        """Removes from `sys.modules` each name for which the script's folder has a file."""
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._specs]
        return {name: sys.modules.pop(name) for name in names if _file_of(name, self._folders)}


def _load(spec: ModuleSpec) -> None:
    module = sys.modules[spec.name] = module_from_spec(spec)
    if spec.loader:
        spec.loader.exec_module(module)
