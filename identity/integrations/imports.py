"""Calling a function when the program imports a module, without importing it ourselves."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """Calls each function once, with its module: at `start`, or when that has been imported."""

    def __init__(self, waiting: dict[str, Callable[[ModuleType], None]]) -> None:
        self._waiting = waiting

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in list(self._waiting):
            if module := sys.modules.get(name):
                self._imported(name, module)

    def stop(self) -> None:
        self._waiting.clear()
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader:  # A plain folder that happens to be called "triton" has no loader.
                    spec.loader = _Loader(spec, self._imported)  # type: ignore[assignment]
                return spec
        return None

    def _imported(self, name: str, module: ModuleType) -> None:
        if module.__spec__ and module.__spec__.origin and (then := self._waiting.pop(name, None)):
            then(module)


class _Loader:
    """Stands in for a module's loader until the module runs, which sees only the real one."""

    def __init__(self, spec: ModuleSpec, then: Callable[[str, ModuleType], None]) -> None:
        self._spec, self._real, self._then = spec, spec.loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._real
        self._spec.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        self._then(self._spec.name, module)
