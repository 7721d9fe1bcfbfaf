"""Which of PyTorch's allocations holds an address, and how its end is seen.

A storage's own data pointer says all: a resize changes it, and death clears it. A C++ weak
reference keeps that word readable without keeping the memory, so a guard reads it directly, and
the rest of the program pays nothing. PyTorch's allocator hook (`torch.cuda._gpu_trace`) is no
alternative: it doubles the cost of an allocation, cannot be turned off, and fails on a free that
happens while an exception is in flight.
"""

import bisect
import ctypes
import gc
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, wraps
from itertools import compress
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from identity.graph.guard.changes import Monitor
from identity.graph.memory.allocations import (
    OWN,
    Allocation,
    Index,
    Region,
    buffer_at,
    end,
    flagged,
)
from identity.graph.memory.locator import lock, young_objects
from identity.graph.memory.torch_layout import storage_offsets

Pool = tuple[int, int]

_SMALLEST_WORKSPACE = 16 * 1024

_storages = Index()
_ownerless = Index()
# The pool of each driver allocation that was met, or None if it is not PyTorch's, by its start and
# with its buffer number. This spares most captures a snapshot, whose cost grows with the process.
_pools: dict[int, tuple[int, Pool | None]] = {}
# A graph's own pool is numbered (n, 0). A shared one is (0, n), but so is a torch.cuda.MemPool.
_shared_pools: set[Pool] = set()
_sweep_at = 64
_graphs_ended = _ends_looked_into = 0


def track_storage(storage: Any) -> Allocation:
    start, size = storage.data_ptr(), storage.nbytes()
    if (known := _storages.find(start)) and start + size - 1 in known:
        return known
    reference = StorageWeakRef(storage)
    start_word, size_word = (reference.cdata + offset for offset in storage_offsets())
    kind = "a tensor" if storage.is_cuda else "a pinned tensor"
    return _storages.add(Allocation(start, size, kind, start_word, size_word, reference))


def track(value: object) -> tuple[int, Allocation, object] | None:
    """For a tensor that a GPU can reach: its address, allocation, and what dies with that."""
    if not _is_plain(type(value)):
        return None
    tensor: Any = value
    try:
        with torch._C.DisableTorchFunction():
            if not (tensor.is_cuda or (tensor.is_cpu and tensor.is_pinned())):
                return None
            address, storage = tensor.data_ptr(), tensor.untyped_storage()
    except RuntimeError:  # sparse, or otherwise without a storage of its own
        return None
    # A storage that cannot be resized borrows its memory, as from DLPack: its death frees nothing.
    if not address or (storage.is_cuda and not storage.resizable()):
        return None
    return address, track_storage(storage), storage


def _is_plain(cls: type) -> bool:
    """Wrappers such as DTensor and FakeTensor have no memory; the tensors inside them do."""
    plain = torch.Tensor.__torch_dispatch__
    return issubclass(cls, torch.Tensor) and cls.__torch_dispatch__ is plain  # type: ignore[attr-defined]


def track_all(objects: list[Any]) -> None:
    classes = [torch.Tensor]
    for cls in classes:
        classes += cls.__subclasses__()
    wanted = set(filter(_is_plain, classes))
    with torch._C.DisableTorchFunction():
        for tensor in compress(objects, map(wanted.__contains__, map(type, objects))):
            track(tensor)
            if tensor.is_leaf:  # a gradient has no Python object until it is asked for
                track(tensor.grad)


def _segments(pool: Pool | None) -> Any:
    arguments = (*(pool or (0, 0)), False)  # (0, 0) is every pool; False leaves out the history
    # PyTorch drops a reference to each of these that it never took (pytorch/pytorch#196366), which
    # crashes once a pool's number is too large to be one of Python's shared integers.
    for argument in arguments:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(argument))
    number = max(arguments)
    references = sys.getrefcount(number)
    segments = torch._C._cuda_memorySnapshot(arguments)["segments"]
    if number > 256 and sys.getrefcount(number) == references:  # a release in which it is mended
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(number))
    return segments


class _Snapshot:
    def __init__(self, pool: Pool | None = None) -> None:
        native = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
        segments = _segments(pool) if native else []
        self.segments = sorted(segments, key=lambda segment: segment["address"])

    def segment(self, address: int) -> Any:
        return _holder(self.segments, "total_size", address)

    def block(self, address: int) -> Any:
        segment = self.segment(address)
        return segment and _holder(segment["blocks"], "size", address)


def _holder(spans: list[Any], size: str, address: int) -> Any:
    at = bisect.bisect(spans, address, key=lambda span: span["address"]) - 1
    return spans[at] if at >= 0 and address < spans[at]["address"] + spans[at][size] else None


def _remember_shared(pool: Pool) -> None:
    global _sweep_at
    if len(_shared_pools) >= _sweep_at:
        _shared_pools.intersection_update(tuple(s["segment_pool_id"]) for s in _Snapshot().segments)
        _pools.clear()
        _sweep_at = max(64, 2 * len(_shared_pools))
    _shared_pools.add(pool)


class Finder:
    """Looks addresses up for one graph, trying what is cheap first and each search only once."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        """`pools` are the graph's own, and then any MemPool that it keeps alive."""
        self._kept = pools
        pool = self._pool = pools[0] if pools else None
        self._searches: dict[str, Callable[[], list[Any]]] = {
            "young": young_objects,
            "all": gc.get_objects,
        }
        self._segments: dict[Region, Allocation] = {}
        if pool and not pool[0]:
            _remember_shared(pool)
        _look_into_ends()

    def find(self, address: int, region: Region) -> Allocation | None:
        """None if the memory is not PyTorch's, or the driver's word on it is all there is."""
        if region.host:
            return self._storage(address, "young") or self._storage(address, "all")
        pool = self._pool_of(address, region)
        if pool is None:
            return None
        if pool in self._kept:
            return OWN
        if pool[0] or pool in _shared_pools:
            # Tensors in a graph's pool are dropped freely; only the pool's end makes it unusable.
            made = Allocation(
                *region[:2], "another graph's pool", buffer=region.buffer, pooled=True
            )
            return self._segments.setdefault(region, made)
        if found := self._storage(address, "young") or _ownerless.find(address):
            return found
        if not (block := self._everything.block(address)):
            return None
        start, size = block["address"], block["size"]
        if block["state"] != "active_allocated":
            return Allocation(address, 0, "a tensor", vacant=True)
        if found := self._storage(address, "all") or _storages.find(start):
            return found
        _hear_of_frees()
        kind = "a workspace or other block with no tensor"
        return _ownerless.add(flagged(start, size, kind, buffer=buffer_at(start), ownerless=True))

    def _storage(self, address: int, search: str) -> Allocation | None:
        if not (found := _storages.find(address)) and search in self._searches:
            track_all(self._searches.pop(search)())
            found = _storages.find(address)
        return found

    def _pool_of(self, address: int, region: Region) -> Pool | None:
        if _pools.get(region.start, (None,))[0] != region.buffer:
            segment = (self._pool and self._own.segment(address)) or self._everything.segment(
                address
            )
            _pools[region.start] = region.buffer, segment and tuple(segment["segment_pool_id"])
        return _pools[region.start][1]

    @cached_property
    def _own(self) -> _Snapshot:
        return _Snapshot(self._pool)

    @cached_property
    def _everything(self) -> _Snapshot:
        return _Snapshot()


@cache
def _hear_of_frees() -> None:
    """Wrap the two functions by which Python code frees a block that has no tensor."""
    clear, delete = (
        torch._C._cuda_clearCublasWorkspaces,
        torch._C._cuda_cudaCachingAllocator_raw_delete,
    )

    @wraps(clear)
    def clear_workspaces() -> None:
        clear()
        _end_freed(a for a in _ownerless if a.size >= _SMALLEST_WORKSPACE)

    @wraps(delete)
    def delete_block(address: int) -> None:
        if allocation := _ownerless.find(address):
            end(allocation)
        delete(address)

    torch._C._cuda_clearCublasWorkspaces = clear_workspaces
    torch._C._cuda_cudaCachingAllocator_raw_delete = delete_block


def graph_ended() -> None:
    """A CUDAGraph was reset, or is about to be destroyed.

    C++ then frees blocks that have no tensor. In PyTorch 2.13 and 2.14 these include the cuBLAS
    workspace of its capture stream, which other graphs may use (pytorch/pytorch#193402).
    """
    global _graphs_ended
    _graphs_ended += 1


def _look_into_ends() -> tuple[()]:
    global _ends_looked_into
    with lock:
        if _ends_looked_into != _graphs_ended:
            _ends_looked_into = _graphs_ended
            _end_freed(_ownerless)
    return ()


# For a graph that uses such blocks. It reports nothing itself: it ends their allocations.
OWNERLESS = Monitor([lambda: _graphs_ended], _look_into_ends)


def _end_freed(suspects: Iterable[Allocation]) -> None:
    if living := [allocation for allocation in suspects if not allocation.fate()]:
        snapshot = _Snapshot()
        for allocation in living:
            block = snapshot.block(allocation.start) or {}
            now = block.get("state"), block.get("address"), block.get("size")
            if now != ("active_allocated", allocation.start, allocation.size):
                end(allocation)
