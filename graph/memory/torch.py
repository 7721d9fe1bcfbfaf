"""Which of PyTorch's allocations holds an address, and how its end is seen.

A resize changes a storage's data pointer, and its death clears that pointer. A C++ weak
reference keeps that word readable without keeping the memory, so a guard reads it directly, and
the rest of the program pays nothing. PyTorch's allocator hook for tracing is no
alternative: it doubles the cost of an allocation, cannot be turned off, and fails on a free that
happens while an exception is in flight.
"""

import gc
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import torch

from identity import torch_internals
from identity.cuda.buffers import Region
from identity.graph.memory import torch_blocks
from identity.graph.memory.allocations import (
    OWN,
    Allocation,
    Death,
    Index,
    lock,
    young_objects,
)
from identity.graph.memory.torch_blocks import Pool, Snapshot

_storages = Index()
# Storages whose memory is another's, as from DLPack. Their death alone frees nothing.
borrowed = Index()
# The pool of each driver allocation that was met, or None if it is not PyTorch's, by its start and
# with its buffer number. This spares most captures a snapshot, whose cost grows with the process.
_pools: dict[int, tuple[int, Pool | None]] = {}
# A graph's own pool is numbered (n, 0). A shared one is (0, n), but so is a torch.cuda.MemPool.
_shared_pools: set[Pool] = set()
_sweep_at = 64


def track_storage(storage: Any, index: Index = _storages) -> Allocation:
    start, size = storage.data_ptr(), storage.nbytes()
    if (known := index.find(start)) and start + size - 1 in known:
        return known
    words = torch_internals.storage_words()(storage)
    kind = "a tensor" if storage.is_cuda else "a pinned tensor"
    return index.add(Allocation(start, size, kind, *words, death=Death(storage)))


def track(value: object) -> tuple[int, Allocation, object] | None:
    """For a tensor that a GPU can reach: its address, allocation, and what dies with that."""
    if not _is_plain(type(value)):
        return None
    tensor: Any = value
    try:
        with torch_internals.tensors().without_overrides():
            if not (tensor.is_cuda or (tensor.is_cpu and tensor.is_pinned())):
                return None
            address, storage = tensor.data_ptr(), tensor.untyped_storage()
    except RuntimeError:  # The tensor is sparse, or has no storage of its own for another reason.
        return None
    if not address:
        return None
    if storage.is_cuda and not storage.resizable():
        return address, track_storage(storage, borrowed), None
    return address, track_storage(storage), storage


def address_of(value: object) -> int | None:
    """Where a tensor's storage begins."""
    try:
        with torch_internals.tensors().without_overrides():
            return value.untyped_storage().data_ptr() if _is_plain(type(value)) else None  # type: ignore[attr-defined]
    except RuntimeError:
        return None


def holder(start: int) -> Allocation:
    """The tensor or the bare block that is at this address of a graph's pool now."""
    with lock:
        return Finder(()).block(start) or _vacant(start)


def _vacant(address: int) -> Allocation:
    return Allocation(address, 0, "a tensor", vacant=True)


def _is_plain(cls: type) -> bool:
    """Wrappers such as DTensor and FakeTensor have no memory; the tensors inside them do."""
    plain = torch.Tensor.__torch_dispatch__
    return issubclass(cls, torch.Tensor) and cls.__torch_dispatch__ is plain  # type: ignore[attr-defined]


def track_all(objects: list[Any]) -> None:
    classes = [torch.Tensor]
    for cls in classes:
        classes += cls.__subclasses__()
    wanted = set(filter(_is_plain, classes))
    with torch_internals.tensors().without_overrides():
        for tensor in compress(objects, map(wanted.__contains__, map(type, objects))):
            track(tensor)
            track(gradient_of(tensor))  # It has no Python object until it is asked for.


def gradient_of(tensor: Any) -> Any:
    try:
        return tensor.grad if tensor.is_leaf else None
    except RuntimeError:  # It is a view that was made under no_grad, of a tensor that has changed.
        return None


def _remember_shared(pool: Pool) -> None:
    global _sweep_at
    if len(_shared_pools) >= _sweep_at:
        _shared_pools.intersection_update(tuple(s["segment_pool_id"]) for s in Snapshot().segments)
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
        torch_blocks.catch_up()

    def find(self, address: int, region: Region) -> Allocation | None:
        """None if the memory is not PyTorch's, or if only the driver knows about it."""
        if region.host:
            return self._storage(address, "young") or self._storage(address, "all")
        if is_new := _pools.get(region.start, (None,))[0] != region.buffer:
            own = self._pool and self._own.segment(address)
            segment = own or self._everything.segment(address)
            _pools[region.start] = region.buffer, segment and tuple(segment["segment_pool_id"])
        pool = _pools[region.start][1]
        if pool is None:
            # A tensor of cudaMallocAsync's has no pool, nor has one that borrows its memory.
            found = self._storage(address, "young")
            if not found and is_new and not borrowed.find(address):
                found = self._storage(address, "all")
            return None if torch_blocks.is_native() else found
        if pool in self._kept:
            return OWN
        if pool[0] or pool in _shared_pools:
            # Tensors in a graph's pool are dropped freely; only the pool's end makes it unusable.
            made = Allocation(
                *region[:2], "another graph's pool", buffer=region.buffer, pooled=True, pool=pool
            )
            return self._segments.setdefault(region, made)
        return self.block(address)

    def block(self, address: int) -> Allocation | None:
        if found := self._storage(address, "young") or torch_blocks.find(address):
            return found
        if not (block := self._everything.block(address)):
            return None
        start, size = block["address"], block["size"]
        if block["state"] != "active_allocated":
            return _vacant(address)
        if found := self._storage(address, "all") or _storages.find(start):
            return found
        return torch_blocks.follow(start, size)

    def _storage(self, address: int, search: str) -> Allocation | None:
        if not (found := _storages.find(address)) and search in self._searches:
            track_all(self._searches.pop(search)())
            found = _storages.find(address)
        return found

    @cached_property
    def _own(self) -> Snapshot:
        return Snapshot(self._pool)

    @cached_property
    def _everything(self) -> Snapshot:
        return Snapshot()
