"""The tensors in a call's arguments, in its result, or in a note."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

_DEPTH = 4
_LONGEST = 64  # A longer list that begins with a plain value, such as token ids, is not searched.


def tensors_in(value: Any) -> list[tuple[str, Any]]:
    """Each tensor with its path. An object's attributes may be caches, so are a last resort."""
    for with_attributes in False, True:
        leaves = _leaves(value, "", _DEPTH, with_attributes)
        if found := [pair for pair in leaves if isinstance(pair[1], torch.Tensor)]:
            return found
    return []


def noted(name: str, value: Any) -> list[tuple[str, Any]]:
    """A note may have arrays and numbers too. What is neither is given as None."""
    return [(path, _as_tensor(leaf)) for path, leaf in _leaves(value, name, _DEPTH, False)]


def _as_tensor(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    array = (
        np.array(value) if isinstance(value, np.ndarray | np.generic | int | float | list) else None
    )
    return torch.from_numpy(array) if array is not None and array.dtype.kind in "biufc" else None


def _leaves(value: Any, name: str, depth: int, with_attributes: bool) -> Iterator[tuple[str, Any]]:
    if not depth or (parts := _parts(value, with_attributes)) is None:
        yield name, value
        return
    for key, part in parts:
        yield from _leaves(part, f"{name}.{key}" if name else str(key), depth - 1, with_attributes)


def _parts(value: Any, with_attributes: bool) -> Iterable[tuple[object, Any]] | None:
    if isinstance(value, torch.Tensor | torch.nn.Module | torch.optim.Optimizer | type):
        return None
    if isinstance(value, Mapping):
        return [(key, part) for key, part in value.items() if isinstance(key, str | int)]
    if isinstance(value, list | tuple):
        is_plain = len(value) > _LONGEST and isinstance(value[0], str | int | float)
        return None if is_plain else enumerate(value)
    if dataclasses.is_dataclass(value):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return list(vars(value).items()) if with_attributes and hasattr(value, "__dict__") else None
