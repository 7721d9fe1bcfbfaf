"""Attaching the integrations, and taking them off again.

An integration is a function that is given a framework's module, once the program has imported it,
and a stack on which it leaves the undoing of whatever it changes.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from identity.errors import warn
from identity.integrations.imports import ImportHook
from identity.patching import replace
from identity.policies import history
from identity.runtime import imported, registry, variables
from identity.torch_internals import INDUCTOR, INDUCTOR_GRAPHS, INDUCTOR_LAUNCHER

if TYPE_CHECKING:
    from identity.artifacts import Code
    from identity.choices import Choice
    from identity.graph.guard.guard import OnStale


# For each module of a framework, its integrations in this package. They are attached in order, up
# to the first that fails. Each is imported only then, since many of them import their framework.
_INTEGRATIONS = {
    "cupy": ["cupy.attach"],
    "flashinfer.jit.core": ["extensions.attach_flashinfer"],
    "jax": ["settings.attach_jax"],
    "numba.cuda": ["numba.attach"],
    "torch": ["installation._attach_torch"],
    "torch.utils.cpp_extension": ["extensions.attach_torch"],
    "triton": [f"triton.{part}.attach" for part in ("loads", "store", "launchers", "tuning")],
    INDUCTOR_GRAPHS: ["inductor.loads.attach_graphs"],
    INDUCTOR_LAUNCHER: ["inductor.loads.attach_launcher"],
    f"{INDUCTOR}.async_compile": ["installation._attach_workers"],
    f"{INDUCTOR}.codecache": ["inductor.graph_cache.attach"],
    f"{INDUCTOR}.fx_passes.pad_mm": ["inductor.timings.attach_padding"],
    f"{INDUCTOR}.runtime.benchmarking": ["inductor.timings.attach_benchmarks"],
    f"{INDUCTOR}.runtime.triton_heuristics": ["inductor.kernels.attach"],
    f"{INDUCTOR}.scheduler": ["inductor.templates.attach_fusion"],
    f"{INDUCTOR}.select_algorithm": ["inductor.templates.attach_selection"],
}

_STRICT = "IDENTITY_STRICT"

options: dict[str, Any] = {}  # for the captures to come
_undo = ExitStack()
_installed = False


def install(
    *, watch: object = None, on_stale: "OnStale | None" = None, policies: bool | None = None
) -> None:
    """`identity.install`, less the keywords that need the audit."""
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
        imports = ImportHook(dict.fromkeys(_INTEGRATIONS, _attach))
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


def pin(name: str, read: "Callable[[], Sequence[Choice]]") -> None:
    """Make the choices of this report again, until `uninstall`. It is read when first needed."""
    from identity.cache.choices import pin

    pin.start(_undo, name, read)


def be_strict() -> None:
    """The setting goes into the environment, so that the processes that this one starts have it."""
    before = os.environ.get(_STRICT)
    os.environ[_STRICT] = "1"
    if before is None:
        _undo.callback(os.environ.pop, _STRICT, None)
    else:
        _undo.callback(os.environ.update, {_STRICT: before})


def _attach(module: ModuleType) -> None:
    try:
        for integration in _INTEGRATIONS[module.__name__]:
            home, _, name = integration.rpartition(".")
            with ExitStack() as undo:
                getattr(import_module(f"{__package__}.{home}"), name)(module, undo)
                _undo.push(undo.pop_all())
    except Exception as error:  # The program's own import must go on, whatever this version is.
        from identity.findings import Finding

        version = getattr(__import__(module.__name__), "__version__", "of this version")
        message = f"{module.__name__} {version} is not recognised, and is left alone: {error}"
        remedy = "Upgrade kernel-identity. Until then, this report may lack kernels and choices."
        registry.add_finding(Finding("framework-unrecognised", message, remedy=remedy))
        warn(message)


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


def _attach_workers(module: ModuleType, undo: ExitStack) -> None:
    from identity.integrations.inductor import workers

    workers.attach(install, module, undo)
