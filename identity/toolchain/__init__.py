"""The compilers, behind one interface. Each is a module with an `open_toolchain`."""

from importlib import import_module
from types import ModuleType

from identity.errors import InputError
from identity.files import FileHashes
from identity.toolchain.job import Toolchain

NAMES = ("nvrtc", "nvcc", "tileiras")

_modules: dict[str, ModuleType] = {}


def select(name: str, hashes: FileHashes) -> Toolchain:
    """The compiler of that name, as the environment chooses it now. Called on every cache hit."""
    if name not in _modules:
        if name not in NAMES:
            raise InputError(f"there is no compiler {name!r}; choose from {', '.join(NAMES)}")
        _modules[name] = import_module(f"identity.toolchain.{name}")
    toolchain: Toolchain = _modules[name].open_toolchain(hashes)
    return toolchain
