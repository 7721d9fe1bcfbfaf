"""Attaching the integrations, and taking them off again.

An integration is a function that is given a framework's module, once the program has imported it,
and a stack on which it leaves the undoing of whatever it changes.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from identity.errors import warn
from identity.integrations.imports import ImportHook
from identity.patching import replace
from identity.policies import history
from identity.runtime import imported, registry, variables
from identity.torch_internals import INDUCTOR_GRAPHS, INDUCTOR_LAUNCHER

if TYPE_CHECKING:
    from identity.artifacts import Code
    from identity.graph.guard.guard import OnStale


_FRAMEWORKS = ("cupy", "jax", "numba.cuda", "torch", INDUCTOR_GRAPHS, INDUCTOR_LAUNCHER, "triton")

options: dict[str, Any] = {}  # for the captures to come
_undo = ExitStack()
_installed = False


def install(
    *, watch: object = None, on_stale: "OnStale | None" = None, policies: bool | None = None
) -> None:
    """Guard PyTorch's CUDA graphs, note what code runs, and compile CuPy's through the cache.

    It imports no framework: each is covered now, or when the program imports it. The keywords are
    those of `capture`, and hold for every graph that is captured from now on. A later call changes
    only those that it gives. Raises InputError, and changes nothing, if one cannot be used.
    """
    global _installed
    keywords: dict[str, Any] = {"watch": watch, "on_stale": on_stale, "policies": policies}
    if given := {name: value for name, value in keywords.items() if value is not None}:
        from identity.graph.recording.options import Options

        # We keep its watchers and not `watch` itself, because they keep no model alive.
        checked = Options(**given)
        options.update({name: getattr(checked, name) for name in given})
    if not _installed:
        _installed = True
        history.start(_undo)
        imports = ImportHook(dict.fromkeys(_FRAMEWORKS, _attach))
        _undo.callback(imports.stop)
        imports.start()
        _attach_libraries()
        imported.follow(_undo)
        variables.follow(_undo, history.is_compiling)


def uninstall() -> None:
    """Put the frameworks back as they were. Graphs that were guarded replay unchecked."""
    global _installed
    _undo.close()
    options.clear()
    _installed = False


def _attach(module: ModuleType) -> None:
    try:
        with ExitStack() as undo:
            _integration(module.__name__)(module, undo)
            _undo.push(undo.pop_all())
    except Exception as error:  # The program's own import must go on, whatever this version is.
        version = getattr(__import__(module.__name__), "__version__", "of this version")
        warn(f"{module.__name__} {version} is not recognised, and is left alone: {error}")


def _attach_libraries() -> None:
    @cache
    def searcher() -> Callable[[Sequence[str]], "Mapping[str, Code | None]"]:
        # These imports wait for the first capture. One store is kept, so that a library is hashed
        # only once even with the cache off.
        from identity.cache.local.store import for_compiling
        from identity.integrations.library_kernels import homes

        return partial(homes, store=for_compiling())

    replace(_undo, registry, "search", lambda symbols: searcher()(symbols))
    _undo.callback(registry.forget, registry.Loader.LIBRARY)


def _attach_torch(module: ModuleType, undo: ExitStack) -> None:
    from identity.integrations import settings, torch

    torch.attach(options, module, undo)
    settings.attach_torch(module, undo)


def _integration(name: str) -> Callable[[ModuleType, ExitStack], None]:
    """Each is imported only now, since some of them import their framework."""
    if name == "cupy":
        from identity.integrations import cupy

        return cupy.attach
    if name == "numba.cuda":
        from identity.integrations import numba

        return numba.attach
    if name == "jax":
        from identity.integrations import settings

        return settings.attach_jax
    if name == "torch":
        return _attach_torch
    if name == "triton":
        from identity.integrations import triton

        return triton.attach
    from identity.integrations import inductor

    return inductor.attach_graphs if name == INDUCTOR_GRAPHS else inductor.attach_launcher
