"""How a private part of PyTorch is tried before it is used."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

from identity.errors import CaptureError

T = TypeVar("T")


def part(purpose: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Makes a part of a function that is given the `torch` module, and tries the sample."""

    def declare(prove: Callable[..., T]) -> Callable[..., T]:
        @cache
        @wraps(prove)
        def proved(*arguments: Any) -> T:
            import torch

            try:
                return prove(torch, *arguments)
            except Exception as error:
                raise CaptureError(unrecognised(purpose.format(*arguments), error)) from error

        return proved

    return declare


def unrecognised(purpose: str, error: Exception) -> str:
    return (
        f"PyTorch {sys.modules['torch'].__version__} has changed a private part that is needed to "
        f"{purpose} ({error}); upgrade kernel-identity, or use an earlier PyTorch"
    )


def require(fact: object) -> None:
    if not fact:
        raise ValueError("it gives a wrong answer for a sample")
