"""A loaded kernel, which can be called on any framework's arrays and streams."""

import weakref
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from identity.cuda import streams
from identity.cuda.demangling import Type, prototype, types_of
from identity.cuda.images import Dim, EntryPoint
from identity.errors import DriverError, InputError
from identity.policies.routes import Route
from identity.runtime.arguments import convert, current_stream
from identity.runtime.registry import Loadable


class Note(NamedTuple):
    """What we know about one of our captured launches, and the driver does not."""

    types: tuple[Type, ...]
    route: Route | None


class NoteTaker:
    """Collects a Note for each graph node that one of our kernels adds, until it is closed."""

    def __init__(self) -> None:
        self.notes: dict[int, Note] = {}
        _note_takers.add(self)

    def close(self) -> None:
        _note_takers.discard(self)


_note_takers: weakref.WeakSet[NoteTaker] = weakref.WeakSet()


class Owner(Protocol):
    """The module that a kernel belongs to."""

    artifact: Loadable

    def require_loaded(self) -> None: ...


class Kernel:
    def __init__(self, module: Owner, entry_point: EntryPoint) -> None:
        self.module, self.entry_point, self.symbol = module, entry_point, entry_point.symbol
        self._shared_memory = 0

    @property
    def name(self) -> str:
        return prototype(self.symbol).name

    @property
    def core(self) -> Any:
        """The cuda.core Kernel, for its attributes and occupancy."""
        return self.entry_point.core

    @cached_property
    def _parameters(self) -> list[tuple[int, Type]]:
        sizes = self.entry_point.parameter_sizes()
        return list(zip(sizes, types_of(self.symbol, len(sizes)), strict=True))

    def __call__(
        self,
        *arguments: Any,
        grid: Dim,
        block: Dim,
        shared_memory: int = 0,
        cluster: Dim | None = None,
        stream: Any = None,
        route: Route | None = None,
    ) -> None:
        """Launch `grid` blocks on `stream`, by default the current one of the arrays' framework.

        An argument is a PyTorch tensor, a CuPy array, a cuda.core buffer, an address or a number.
        Numbers are converted to the size of their parameter. Raises InputError if one cannot be.
        """
        self.module.require_loaded()
        if len(arguments) != len(self._parameters):
            count = len(self._parameters)
            raise InputError(f"{self.name} takes {count} arguments, not {len(arguments)}")
        if not isinstance(route, Route | None):
            raise InputError(f"route is a {type(route).__name__}, not an identity.policies.Route")
        values, types = [], []
        for index, (argument, parameter) in enumerate(
            zip(arguments, self._parameters, strict=True)
        ):
            try:
                value, kind = convert(argument, *parameter)
            except (TypeError, OverflowError) as error:
                raise InputError(f"argument {index} of {self.name}: {error}") from None
            values.append(value)
            types.append(kind)
        handle = current_stream(arguments) if stream is None else streams.handle_of(stream)
        if shared_memory > self._shared_memory:
            self._allow(shared_memory)
        try:
            self.entry_point.launch(values, handle, grid, block, cluster, shared_memory)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.name} cannot be launched: {error}") from error
        except Exception as error:  # cuda.core's CUDAError is private, so it cannot be named here.
            shape = f"grid {grid}, block {block} and {shared_memory} bytes of shared memory"
            raise DriverError(f"{self.name} cannot be launched with {shape}: {error}") from error
        if _note_takers:
            for node in streams.capture_info(handle).frontier:
                for taker in list(_note_takers):
                    taker.notes[int(node)] = Note(tuple(types), route)

    def _allow(self, shared_memory: int) -> None:
        try:
            self.entry_point.allow_shared_memory(shared_memory)
        except DriverError as error:
            raise InputError(
                f"the device cannot give {self.name} {shared_memory} bytes of shared memory"
            ) from error
        self._shared_memory = shared_memory

    def __repr__(self) -> str:
        return f"<Kernel {self.name} of {self.module.artifact.name}>"
