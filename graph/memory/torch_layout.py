"""Reading a tensor's storage, and a storage's data pointer, straight from PyTorch's C++ objects.

`data_ptr()` takes 75 ns, which a model and its optimizer would pay hundreds of times before every
replay; reading the word takes 2. No offset is assumed: each is found on a sample, and then proved
by changing the sample.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from identity.errors import CaptureError
from identity.graph.memory.allocations import gather, peek


def _offset_of(value: int, base: int, words: int) -> int:
    found = list((ctypes.c_uint64 * words).from_address(base))
    _require(value in found)
    return found.index(value) * 8


def _require(fact: bool) -> None:
    if not fact:
        raise CaptureError(f"the tensors of PyTorch {torch.__version__} cannot be watched")


@cache
def storage_offsets() -> tuple[int, int]:
    """Where a StorageImpl has its data pointer and its size."""
    storage = torch.UntypedStorage(12345, device="cpu")
    reference = StorageWeakRef(storage)
    base = reference.cdata
    start, size = _offset_of(storage.data_ptr(), base, 10), _offset_of(12345, base, 10)
    storage.resize_(54321)
    _require((peek(base + start), peek(base + size)) == (storage.data_ptr(), 54321))
    del storage
    _require(not peek(base + start))
    return start, size


@cache
def _tensor_offsets() -> tuple[int, int, int]:
    """Where a Python tensor has its TensorImpl, and that has its storage and its offset in it."""
    tensor, other = torch.empty(2000, device="cpu")[1234:], torch.empty(9, device="cpu")[7:]
    impl = _offset_of(tensor._cdata, id(tensor), 5)
    storage = _offset_of(tensor.untyped_storage()._cdata, tensor._cdata, 22)
    offset = _offset_of(1234, tensor._cdata, 22)
    tensor.data = other
    base = peek(id(tensor) + impl)
    _require((peek(base + storage), peek(base + offset)) == (other.untyped_storage()._cdata, 7))
    return impl, storage, offset


def fingerprinter(objects: list[Any]) -> Callable[[list[Any]], object]:
    """A function of a list that tells which objects it holds, and where its tensors' data is.

    It holds no reference to any of them. It is safe because each step follows only pointers that
    the step before found unchanged, in objects that its argument keeps alive.
    """
    impl, storage, offset = _tensor_offsets()
    tensors = [item for item in objects if isinstance(item, torch.Tensor)]
    if not tensors:
        return _identities
    read_impls = gather([id(tensor) + impl for tensor in tensors])
    read_data = gather([tensor._cdata + at for tensor in tensors for at in (storage, offset)])
    planned_identities, planned_impls = _identities(objects), read_impls()

    def fingerprint(objects: list[Any]) -> object:
        if _identities(objects) != planned_identities or read_impls() != planned_impls:
            return object()  # equal to no other reading, since it says nothing of the data
        return planned_identities, planned_impls, read_data()

    return fingerprint


def _identities(objects: list[Any]) -> bytes:
    return numpy.fromiter(objects, object, len(objects)).tobytes()
