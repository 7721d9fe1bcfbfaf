"""The blocks of PyTorch's caching allocator, and the end of those that have no tensor."""

import bisect
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch

from identity import torch_internals
from identity.cuda.buffers import buffer_at
from identity.graph.memory.allocations import Allocation, Index, end, flagged, lock

Pool = tuple[int, int]

_SMALLEST_WORKSPACE = 16 * 1024

_index = Index()  # only blocks that the hooks have followed without a gap
# By their start: the blocks in the index, and earlier ones that a graph still uses.
_followed: weakref.WeakValueDictionary[int, Allocation] = weakref.WeakValueDictionary()
_hooks: ExitStack | None = None
_epoch = _epoch_checked = 0


class Snapshot:
    """The allocator's segments now: those of one pool, or all."""

    def __init__(self, pool: Pool | None = None) -> None:
        native = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
        segments = torch_internals.segments()(pool or (0, 0)) if native else []
        self.segments = sorted(segments, key=lambda segment: segment["address"])

    def segment(self, address: int) -> Any:
        return _holder(self.segments, "total_size", address)

    def block(self, address: int) -> Any:
        segment = self.segment(address)
        return segment and _holder(segment["blocks"], "size", address)


def _holder(spans: list[Any], size: str, address: int) -> Any:
    at = bisect.bisect(spans, address, key=lambda span: span["address"]) - 1
    return spans[at] if at >= 0 and address < spans[at]["address"] + spans[at][size] else None


def find(address: int) -> Allocation | None:
    return _index.find(address)


def follow(start: int, size: int) -> Allocation:
    """The allocation of a block that no Python object holds, such as a cuBLAS workspace."""
    _hook()
    known = _followed.get(start)
    if known is None or known.fate() or known.size != size:
        if known:
            end(known)
        kind = "a workspace or other block with no tensor"
        known = flagged(start, size, kind, buffer=buffer_at(start), ownerless=True)
    _followed[start] = known
    return _index.add(known)


def _hook() -> None:
    global _hooks
    if _hooks is None:
        hook, _hooks = torch_internals.hook_frees(), ExitStack()
        hook(_hooks, _workspaces_cleared, _deleting)


def unhook() -> None:
    """Put PyTorch's functions back. The next check of a graph that needs them hooks them again."""
    global _epoch, _hooks, _index
    with lock:
        if _hooks is not None:
            _hooks.close()
            _hooks, _index = None, Index()
            _epoch += 1


def _workspaces_cleared() -> None:
    with lock:
        _end_freed(each for each in _followed.values() if each.size >= _SMALLEST_WORKSPACE)


def _deleting(address: int) -> None:
    if allocation := _followed.get(address):
        end(allocation)


def graph_ended() -> None:
    """A CUDAGraph was reset, or is about to be destroyed.

    C++ then frees blocks that have no tensor. In PyTorch 2.13 and 2.14 these include the cuBLAS
    workspace of its capture stream, which other graphs may use (pytorch/pytorch#193402).
    """
    global _epoch
    _epoch += 1


def epoch() -> int:
    """Changes whenever a block may have been freed without passing the hooks."""
    return _epoch


def catch_up() -> tuple[()]:
    """End the allocations of such blocks. A guard reports them itself, so this gives no change."""
    global _epoch_checked
    with lock:
        if _epoch_checked != _epoch:
            _epoch_checked = _epoch
            _end_freed(_followed.values())
    return ()


def _end_freed(suspects: Iterable[Allocation]) -> None:
    if living := [allocation for allocation in suspects if not allocation.fate()]:
        _hook()
        snapshot = Snapshot()
        for allocation in living:
            block = snapshot.block(allocation.start) or {}
            now = block.get("state"), block.get("address"), block.get("size")
            if now != ("active_allocated", allocation.start, allocation.size):
                end(allocation)
