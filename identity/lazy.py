"""Public names and attributes that are worked out only when they are first used."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, Generic, TypeVar

from identity import forks

T = TypeVar("T")


def exports(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`.

    `homes` gives the submodule that defines each name. A submodule is its own home.
    """
    namespace = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with forks.delayed():
            home = import_module(f"{package}.{homes[name]}")
        namespace[name] = home if homes[name] == name else getattr(home, name)
        return namespace[name]

    return get, lambda: sorted({*namespace, *homes})


class cached_property(Generic[T]):
    """That of functools holds a lock in Python 3.11, which a forked child can find taken."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
