"""Running code on the device, from a known state, and reading back what it made."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from identity.errors import InputError
from identity.graph import LaunchSet
from identity.verify.claims import POISONS, Outputs
from identity.verify.frameworks import Framework
from identity.verify.probes import Arguments, HostArray, Use, dtype_name

# These limit the search for the block that held the last run's result.
_MOST_BLOCKS, _MOST_BYTES = 32, 256 << 20


class Runner:
    """`code` and its arguments. Its outputs are those declared, then any others that it returns."""

    def __init__(
        self, framework: Framework, code: Callable[..., Any], arguments: Arguments
    ) -> None:
        self._framework, self._code, self._arguments = framework, code, arguments
        with framework.current():
            self._given = [
                framework.empty(a.stored.shape, a.dtype) if isinstance(a, HostArray) else a
                for a in arguments
            ]
        self._freed: list[tuple[int, int]] = []  # address and size of what was last returned
        self._graph: Any = None
        self._captured: Any = None

    def run(self, poison: int = POISONS[0], arguments: Arguments | None = None) -> Outputs:
        with self._framework.current():
            self._reset(arguments or self._arguments, poison)
            self._poison_freed(poison)
            return self._outputs(self._code(*self._given), self._arguments, self._given)

    def run_smaller(self, poison: int, arguments: Arguments, padding: Arguments) -> Outputs:
        """Run with other numbers, and with arrays that may be smaller than the first ones.

        Each array is the start of its full-sized allocation, and `padding` fills the rest. So a
        launch whose grid does not shrink stays within our memory, and finds valid values there.
        """
        framework = self._framework
        with framework.current():
            self._reset(padding, poison)
            views = [
                framework.view(given, a.stored.shape) if isinstance(a, HostArray) else a
                for a, given in zip(arguments, self._given, strict=True)
            ]
            for host, view in _arrays(arguments, views):
                if host.use is not Use.OUTPUT:
                    framework.memory.upload(framework.address(view), host.stored)
            self._poison_freed(poison)
            return self._outputs(self._code(*views), arguments, views)

    def capture(self) -> LaunchSet:
        if self._graph is None:
            # Lazy compiles, autotuning and workspaces cannot be captured, so they happen here.
            self.run()
            with self._framework.capture() as graph:
                self._captured = self._code(*self._given)
            self._graph = graph
        launches: LaunchSet = self._graph.launches
        return launches

    def replay(self, poison: int, arguments: Arguments) -> Outputs:
        self.capture()
        with self._framework.current():
            self._reset(arguments, poison)
            self._graph.replay()
            return self._outputs(self._captured, self._arguments, self._given)

    def _reset(self, arguments: Arguments, poison: int) -> None:
        memory = self._framework.memory
        memory.wait()
        for host, given in _arrays(arguments, self._given):
            if host.use is Use.OUTPUT:
                memory.fill(self._framework.address(given), poison, host.stored.nbytes)
            else:
                memory.upload(self._framework.address(given), host.stored)

    def _poison_freed(self, poison: int) -> None:
        """A caching allocator gives the code its last result's block again, answer and all.

        Writing to that address could hit a view of the user's weights. Allocating it cannot.
        """
        held = []
        for address, size in self._freed:
            for _ in range(max(1, min(_MOST_BLOCKS, _MOST_BYTES // size))):
                held.append(self._framework.empty((size,), "uint8"))
                start = self._framework.address(held[-1])
                self._framework.memory.fill(start, poison, size)
                if start == address:
                    break

    def _outputs(self, returned: Any, arguments: Arguments, passed: Sequence[Any]) -> Outputs:
        framework = self._framework
        declared = [pair for pair in _arrays(arguments, passed) if pair[0].use is not Use.INPUT]
        outputs = [_read(framework, given, host.dtype) for host, given in declared]
        self._freed = []
        for value in _flatten(returned):
            # Triton's kernel[grid](...) returns the compiled kernel, which is not an output.
            launch = type(value).__module__.startswith("triton.")
            if launch or any(value is given for _, given in declared):
                continue
            if (array := framework.dense(value)) is None:
                raise InputError(
                    f"the code returned a {type(value).__name__}, not a device array; "
                    "return only the arrays to compare, on the device of the arguments"
                )
            outputs.append(_read(framework, array, dtype_name(array.dtype)))
            if size := outputs[-1].stored.nbytes:
                self._freed.append((framework.address(value), size))
        if not any(output.stored.size for output in outputs):
            raise InputError(
                "the code has no output: return one, or use probe.output or probe.inout"
            )
        return outputs


def evaluate(
    framework: Framework, reference: Callable[..., Any], arguments: Arguments, *, on_device: bool
) -> Outputs:
    """What `reference` returns for the inputs among `arguments`, with floats as float64."""

    def widened(host: HostArray) -> Any:
        values = host.values
        if not on_device:
            return values
        array = framework.empty(values.shape, values.dtype.name)
        framework.memory.upload(framework.address(array), values)
        return array

    def read(value: Any) -> HostArray:
        if (array := framework.dense(value)) is not None:
            return _read(framework, array, dtype_name(array.dtype))
        values = np.asarray(framework.to_numpy(value))
        return HostArray.rounded(values, dtype_name(values.dtype))

    with framework.current():
        framework.memory.wait()
        inputs = [
            widened(a) if isinstance(a, HostArray) else a
            for a in arguments
            if not (isinstance(a, HostArray) and a.use is Use.OUTPUT)
        ]
        expected = list(map(read, _flatten(reference(*inputs))))
    if all(np.isnan(array.values).all() for array in expected):
        raise InputError("the reference returned nothing, or only NaN, so it can show nothing")
    return expected


def _arrays(arguments: Arguments, passed: Sequence[Any]) -> Iterator[tuple[HostArray, Any]]:
    pairs = zip(arguments, passed, strict=True)
    return ((host, given) for host, given in pairs if isinstance(host, HostArray))


def _read(framework: Framework, array: Any, dtype: str) -> HostArray:
    host = HostArray.zeros(tuple(array.shape), dtype)
    framework.memory.wait()
    framework.memory.download(framework.address(array), host.stored)
    return host


def _flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _flatten(item)
    elif value is not None:
        yield value
