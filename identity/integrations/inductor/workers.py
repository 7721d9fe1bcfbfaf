"""Inductor's compile workers are processes of their own, which each task sets up."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from identity.cache.choices import pin
from identity.cache.local import counters
from identity.cache.local import store as stores
from identity.choices import Choice
from identity.integrations.inductor import kernels
from identity.integrations.inductor.loads import is_triton_ours
from identity.patching import wrap
from identity.runtime import registry

_PREFIX = "IDENTITY_"


def attach(install: Callable[[], None], async_compile: Any, undo: ExitStack) -> None:
    def submit(original: Callable[..., Any], pool: Any, task: Any, /, *rest: Any, **kw: Any) -> Any:
        if task is async_compile._worker_compile_triton:
            pinned = pin.named(rest[0].args[0])  # That is the kernel's name.
            task = partial(_work, install, _settings(), pinned, task)
        return original(pool, task, *rest, **kw)

    for pools in async_compile.SubprocPool, async_compile.TrackedProcessPoolExecutor:
        wrap(undo, pools, "submit", submit, "self")
    subproc_pool = sys.modules[async_compile.SubprocPool.__module__]
    wrap(undo, subproc_pool, "python_subprocess_env", _with_this_package)


def _with_this_package(original: Callable[[], dict[str, str]]) -> dict[str, str]:
    """`identity run` may have found this package in a folder that is not on `sys.path`."""
    variables = original()
    path = filter(None, [variables.get("PYTHONPATH"), str(Path(__file__).parents[3])])
    return {**variables, "PYTHONPATH": os.pathsep.join(path)}


def _settings() -> dict[str, str]:
    """The program may have changed them, or its working directory, since the workers started."""
    found = {name: value for name, value in os.environ.items() if name.startswith(_PREFIX)}
    if is_triton_ours():
        from identity.integrations.triton import files

        found[files.SCRATCH] = files.scratch()  # A worker could not remove one of its own.
    return {**found, "IDENTITY_CACHE_DIR": str(stores.current().path)}


def _work(
    install: Callable[[], None],
    settings: Mapping[str, str],
    pinned: Sequence[Choice],
    task: Callable[..., Any],
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    for name in [name for name in os.environ if name.startswith(_PREFIX)]:
        del os.environ[name]
    os.environ.update(settings)
    install()
    with ExitStack() as undo:
        pin.start(undo, "the report", lambda: pinned)
        undo.callback(counters.flush, stores.current(), 1)  # A worker runs no exit handlers.
        known = registry.findings()
        kernel, *rest = task(*arguments, **keywords)
    setattr(kernel, kernels.FINDINGS, [each for each in registry.findings() if each not in known])
    return kernel, *rest
