"""The compilers, behind one interface. Each is a module with an `open_toolchain`."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import cast

from identity import forks
from identity.errors import InputError
from identity.files import FileHashes
from identity.toolchain.job import Toolchain

NAMES = ("nvrtc", "nvcc", "tileiras")


def select(name: str, hashes: FileHashes) -> Toolchain:
    """The compiler of that name, as the environment chooses it now. Called on every cache hit."""
    return _opener(name)(hashes)


@cache
def _opener(name: str) -> Callable[[FileHashes], Toolchain]:
    """A hit imports only the module of its own compiler."""
    if name not in NAMES:
        raise InputError(f"there is no compiler {name!r}; choose from {', '.join(NAMES)}")
    with forks.delayed():
        module = import_module(f"{__name__}.{name}")
    return cast(Callable[[FileHashes], Toolchain], module.open_toolchain)
