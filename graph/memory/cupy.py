"""Which block of CuPy's pools holds an address, and how its end is seen."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from itertools import compress
from types import SimpleNamespace
from typing import Any

import cupy

from identity.cuda.buffers import Region
from identity.graph.memory.allocations import Allocation, Index, end, flagged, lock, young_objects

_POINTERS = {cupy.cuda.MemoryPointer, cupy.cuda.PinnedMemoryPointer}
_POOLED = {
    cupy.cuda.memory.PooledMemory: "a CuPy array",
    cupy.cuda.pinned_memory.PooledPinnedMemory: "a pinned CuPy buffer",
}

_blocks = Index()
_owned = Index()  # the memory that guarded graphs allocate their arrays from


class _Tie:
    """Ends an allocation when its block dies, on any thread. A MemoryHook sees only one thread."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation

    # `end` is bound early, because module globals may be gone when this runs at exit.
    def __del__(self, end: Any = end) -> None:
        end(self.allocation)


class _Owned(cupy.cuda.Memory):  # type: ignore[misc]
    """Device memory that lives as long as its graph, or any array in it."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        with lock:
            self.tie = _Tie(
                _owned.add(flagged(self.ptr, size, "another graph's pool", pooled=True))
            )


def track(value: Any) -> tuple[int, Allocation, object] | None:
    """For an array in a pool: its address, allocation, and an object that dies with it."""
    pointer = value.data if issubclass(type(value), cupy.ndarray) else value
    if type(pointer) not in _POINTERS:
        return None
    block = pointer.mem
    if type(block) not in _POOLED or not block.ptr:
        return None
    if not hasattr(block, "_identity"):
        block._identity = _Tie(_blocks.add(flagged(block.ptr, block.size, _POOLED[type(block)])))
    return pointer.ptr, block._identity.allocation, block._identity


def track_all(objects: list[Any]) -> None:
    for pointer in compress(objects, map(_POINTERS.__contains__, map(type, objects))):
        track(pointer)


class Finder:
    """Looks addresses up for one graph, searching among young objects first."""

    def __init__(self) -> None:
        self._searches: list[Callable[[], list[Any]]] = [gc.get_objects, young_objects]

    def find(self, address: int, region: Region) -> Allocation | None:
        if found := _owned.find(address):
            return found
        while not (found := _blocks.find(address)) and self._searches:
            track_all(self._searches.pop()())
        return found


@contextlib.contextmanager
def private_pool(stream: Any, handle: int, owned: list[tuple[range, object]]) -> Iterator[None]:
    """Make `stream` current, and take arrays from memory that is added to `owned`.

    CuPy would give a capture's intermediates back to its pool, for anybody to take, while every
    replay still writes to them.
    """

    def allocate(size: int) -> Any:
        memory = _Owned(size)
        owned.append((range(memory.ptr, memory.ptr + size), memory))
        return cupy.cuda.MemoryPointer(memory, 0)

    if not isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        protocol = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        stream = cupy.cuda.Stream.from_external(protocol)
    with stream, cupy.cuda.using_allocator(cupy.cuda.MemoryPool(allocate).malloc):
        yield
