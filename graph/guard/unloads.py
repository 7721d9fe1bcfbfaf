"""Newer releases of Triton and Inductor unload a kernel's code when its Python object dies.

A graph does not keep that code, so a replay would launch what is no longer there.
"""

import weakref
from collections.abc import Iterator, Mapping

from identity.cuda.nodes import Function
from identity.graph.guard.changes import Cause, Change, Monitor
from identity.runtime import registry
from identity.runtime.registry import Loaded, Loader

# The driver reuses handles, so a load is remembered by its entry in the registry.
_gone: weakref.WeakSet[Loaded] = weakref.WeakSet()
_count = 0


def note(function: int, symbol: str) -> None:
    """The framework is about to unload this kernel. A finaliser calls this, so it takes no lock."""
    global _count
    if loaded := _entry(function, symbol):
        _gone.add(loaded)
        _count += 1


def monitor(launched: Mapping[Function, int]) -> Monitor:
    """`launched` has the number of launches of each kernel in a graph."""
    kernels = [
        (loaded, function.symbol, count)
        for function, count in launched.items()
        if (loaded := _entry(function.handle, function.symbol)) and loaded not in _gone
    ]

    def changes() -> Iterator[Change]:
        for loaded, name, count in kernels:
            if loaded in _gone:
                what = f"was unloaded by {loaded.loader.name.title()}"
                yield Change(Cause.CODE, name, what, (name,) * count)

    return Monitor([lambda: _count] if kernels else [], changes)


def _entry(function: int, symbol: str) -> Loaded | None:
    handle = function, symbol
    return registry.get(handle, Loader.TRITON) or registry.get(handle, Loader.INDUCTOR)
