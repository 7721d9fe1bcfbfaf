"""Reading a tensor of any kind, unnoticed by the program's modes and subclasses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from identity.torch_internals.parts import part, require


@part("read tensors unobserved")
def unobserved(torch: Any) -> Callable[[], AbstractContextManager[None]]:
    """Gives a block in which no mode and no subclass sees an operation."""
    guards = (
        torch._C.DisableTorchFunction,
        torch._C._DisableTorchDispatch,
        torch._C._DisableFuncTorch,
    )

    class Unobserved:
        def __enter__(self) -> None:
            self._entered = [guard() for guard in guards]
            for guard in self._entered:
                guard.__enter__()

        def __exit__(self, *exception: object) -> None:
            while self._entered:
                self._entered.pop().__exit__(*exception)

    with Unobserved():
        require(not torch._C._is_torch_function_enabled())
    return Unobserved


@part("tell a plain tensor from a wrapper")
def is_plain(torch: Any) -> Callable[[Any], bool]:
    """Gives whether a tensor's elements are the bytes at its address, by its strides."""
    keys, key = torch._C._dispatch_keys, torch._C.DispatchKey
    special = 0
    for name in (
        *("Python", "Conjugate", "Negative", "ZeroTensor", "Functionalize"),
        *("FuncTorchBatched", "FuncTorchGradWrapper"),
    ):
        special |= torch._C.DispatchKeySet(getattr(key, name)).raw_repr()
    dense = torch._C.DispatchKeySet(key.Dense).raw_repr()

    def check(tensor: Any) -> bool:
        bits: int = keys(tensor).raw_repr()
        return bool(bits & (special | dense) == dense)

    with unobserved()():
        sample = torch.ones(1, dtype=torch.complex64, device="cpu")
        require(check(sample) and not check(sample.conj()) and not check(sample.to_sparse()))
    return check


@part("read a tensor's address")
def address(torch: Any) -> Callable[[Any], int]:
    """Unlike `data_ptr`, this does not make a lazy copy take memory of its own."""
    read: Callable[[Any], int] = getattr(torch._C.TensorBase, "const_data_ptr", None) or (
        torch._C.TensorBase.data_ptr
    )
    with unobserved()():
        sample = torch.empty(2, device="cpu")[1:]
        require(read(sample) == sample.data_ptr())
    return read


def inner(tensor: Any) -> list[Any] | None:
    """The tensors that a subclass such as DTensor wraps. None if it is no such subclass."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return None
    if hasattr(type(tensor), "trigger_wait"):  # It is the result of a collective.
        return [tensor.trigger_wait()]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for part in parts if hasattr(part, "untyped_storage")]


def sparse_parts(tensor: Any) -> list[Any]:
    """The indices and the values, as they are stored."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if str(tensor.layout).endswith("r"):  # The rows are compressed.
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def own_tensors(module: Any) -> tuple[Any, Any]:
    """The items of a module's own parameters and buffers, scripted or not."""
    return module._parameters.items(), module._buffers.items()
