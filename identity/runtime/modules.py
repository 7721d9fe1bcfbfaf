"""Artifacts loaded into a CUDA context."""

import logging
import re
import threading
from typing import Any, NamedTuple

from identity.artifacts import Kind, Origin
from identity.cuda import buffers, contexts, device
from identity.cuda.demangling import prototype
from identity.cuda.images import Image
from identity.errors import DriverError, InputError
from identity.policies.declared import admit
from identity.policies.routes import Candidate
from identity.runtime import registry
from identity.runtime.arguments import current_stream
from identity.runtime.kernels import Kernel
from identity.runtime.registry import Loadable, Loaded, Loader

log = logging.getLogger("identity.cache")

OLDEST_DRIVER = (12, 4)  # This is the first driver that describes a kernel's parameters.

_NO_BINARY_FOR_GPU, _UNSUPPORTED_PTX_VERSION = 209, 222
# INVALID_IMAGE, INVALID_PTX and INVALID_SOURCE too. Out of memory is no fault of the image.
_REJECTED = {200, 218, 300, _NO_BINARY_FOR_GPU, _UNSUPPORTED_PTX_VERSION}


class Global(NamedTuple):
    """A `__device__` or `__constant__` variable."""

    name: str
    address: int
    size: int

    def write(self, data: Any) -> None:
        """Copy bytes, or a host array, to the start of the variable, on the current stream."""
        raw = memoryview(data).tobytes()
        if len(raw) > self.size:
            raise InputError(f"{self.name} holds {self.size} bytes, not {len(raw)}")
        buffers.write(self.address, raw, current_stream())

    def read(self) -> bytes:
        return buffers.read(self.address, self.size, current_stream())


class Module:
    """An artifact's kernels and globals. It stays loaded until `unload`, whoever still holds it."""

    def __init__(self, artifact: Loadable, context: int) -> None:
        self.artifact = artifact
        self.context = context
        self._image = Image(artifact.data)
        self.handle = self._image.handle
        self.kernels = {each.symbol: Kernel(self, each) for each in self._image.entry_points}
        self.loaded = True

    def __getitem__(self, name: str) -> Kernel:
        """A kernel by name, by name expression such as "reduce<float>", or by mangled name."""
        symbol = self.artifact.symbols.get(name, name)
        if symbol in self.kernels:
            return self.kernels[symbol]
        named = [kernel for kernel in self.kernels.values() if kernel.name == name]
        if len(named) == 1:
            return named[0]
        if named:
            overloads = ", ".join(kernel.symbol for kernel in named)
            raise InputError(f"{name} is overloaded in {self.artifact.name}; choose {overloads}")
        known = ", ".join(sorted(prototype(symbol).name for symbol in self.kernels)) or "none"
        raise InputError(
            f"{self.artifact.name} has no kernel {name!r}; it has {known}. "
            "A template is compiled only if `names` lists it"
        )

    def variable(self, name: str) -> Global:
        self.require_loaded()
        symbols = self.artifact.symbols
        symbol = symbols.get(name) or symbols.get(f"&{name}") or name
        if (found := self._image.variable(symbol)) is None:
            raise InputError(
                f"{self.artifact.name} has no variable {name!r}; "
                f'list one in a namespace in `names`, as "&{name}"'
            )
        return Global(name, *found)

    def unload(self) -> None:
        """Wait for the device, and free the code. A graph that holds these kernels goes stale."""
        global _revision
        with _lock:
            if self.loaded:
                contexts.wait()
                self.loaded = False
                for table in (_modules, _current):
                    for key in [key for key, module in table.items() if module is self]:
                        del table[key]
                _revision += 1
                registry.remove(self.handle)
                self._image.unload()

    def require_loaded(self) -> None:
        if not self.loaded:
            raise InputError(f"{self.artifact.name} was unloaded; call load() again")

    def __repr__(self) -> str:
        return f"<Module {self.artifact.name} {self.artifact.digest[:12]}>"


_lock = threading.RLock()
_modules: dict[tuple[object, ...], Module] = {}  # by `_key`, so that nothing is loaded twice
_current: dict[tuple[object, ...], Module] = {}  # by `_slot`: the module that was loaded last
_revision = 0


def load(artifact: Loadable) -> Module:
    """The artifact's module in the current context, or else in the first device's primary one.

    Raises PolicyError if a policy refuses it, and DriverError if the driver does.
    """
    global _revision
    if what := {Kind.LTOIR: "LTO-IR", Kind.OBJECT: "an object"}.get(artifact.kind):
        raise InputError(f"{artifact.name} is {what}, which must be linked before it is loaded")
    context = _context()
    key = _key(artifact, context)
    with _lock:
        admit([Candidate("load", artifact.name, artifact.identity)])
        if key not in _modules:
            module = _load_or_rebuild(artifact, context)
            _modules[key] = _modules[_key(module.artifact, context)] = module
            code = module.artifact.identity
            registry.add(module.handle, Loaded(Loader.IDENTITY, code, module.artifact, module))
        module = _modules[key]
        for symbol in module.kernels:
            if _current.get(slot := _slot(module, symbol)) is not module:
                _current[slot] = module
                _revision += 1
    return module


def current(module: Module, symbol: str) -> Module | None:
    """The version of this kernel that was loaded last: `module` itself, or an edit of it."""
    return _current.get(_slot(module, symbol))


def revision() -> int:
    """Changes whenever `current` may."""
    return _revision


def _key(artifact: Loadable, context: int) -> tuple[object, ...]:
    return context, artifact.name, artifact.identity


def _slot(module: Module, symbol: str) -> tuple[object, ...]:
    # The same name with other options is a variant, such as another tile size, and not an edit.
    return module.context, module.artifact.name, module.artifact.options, symbol


def _context() -> int:
    """The number of the context to load into. Raises DriverError that says what is missing."""
    try:
        version = device.driver_api()
        device.current_ordinal()
    except DriverError as error:
        raise DriverError(
            f"loading a kernel needs a GPU, and an NVIDIA driver for CUDA {_dotted(OLDEST_DRIVER)} "
            f"or later ({error})",
            error.code,
        ) from error
    if version < OLDEST_DRIVER:
        raise DriverError(
            f"the NVIDIA driver runs CUDA {_dotted(version)}, and loading a kernel needs "
            f"{_dotted(OLDEST_DRIVER)} or later; update the driver"
        )
    return contexts.number(contexts.enter())


def _load_or_rebuild(artifact: Loadable, context: int) -> Module:
    try:
        return Module(artifact, context)
    except DriverError as error:
        if error.code not in _REJECTED:
            raise
        if artifact.origin is Origin.COMPILED:
            raise _explained(error, artifact) from error
        log.warning("the driver rejected the cached %s (%s); compiling again", artifact.name, error)
    fresh = artifact.rebuild()
    admit([Candidate("load", fresh.name, fresh.identity)])
    try:
        return _modules.get(_key(fresh, context)) or Module(fresh, context)
    except DriverError as error:
        raise _explained(error, fresh) from error


def _explained(error: DriverError, artifact: Loadable) -> DriverError:
    runs = f"CUDA {_dotted(device.driver_api())}"
    compiler = artifact.compiler
    maker = f"{compiler.name} {compiler.version}" if compiler else "its compiler"
    if error.code == _UNSUPPORTED_PTX_VERSION:
        isa = re.search(rb"^\.version (\S+)", artifact.data, re.MULTILINE)
        reason = (
            f"{maker} wrote PTX{' ' + isa[1].decode() if isa else ''}, which is newer than the "
            f"driver's {runs}. Update the driver, compile to a cubin, or use a compiler of {runs}"
        )
    elif error.code == _NO_BINARY_FOR_GPU:
        here = device.describe(device.current_ordinal())
        reason = (
            f"it was compiled for {artifact.arch}, and the {here.name} is {here.arch}. "
            "Leave `arch` out to compile for this device"
        )
    else:
        reason = f"{error}. It comes from {maker}, and the driver runs {runs}"
    return DriverError(f"the driver cannot load {artifact.name}: {reason}", error.code)


def _dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)
