"""The facts of the values that a user gives to agree()."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from identity.audit.ranks.facts import Named, flatten, items_of


def of_values(
    values: Mapping[str, Any], ranks: Sequence[int], is_wanted: Callable[[str], bool]
) -> Named:
    held: list[tuple[str, Any]] = []

    def set_aside(name: str, value: Any) -> bool:
        if is_taken := isinstance(value, torch.Tensor | torch.nn.Module | torch.optim.Optimizer):
            held.append((name, value))
        return is_taken

    for name, value in items_of(values, "values"):
        yield from flatten(f"value {name}", value, set_aside)
    if held:
        from identity.audit.ranks import tensors  # Plain values must not need NumPy.

        yield from tensors.facts_of(held, ranks, is_wanted)
