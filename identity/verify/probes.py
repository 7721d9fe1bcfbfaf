"""Seeded inputs, and arrays as the host keeps them."""

import enum
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from identity.errors import InputError
from identity.records.framing import frame_value

DTYPES = ("float32", "float64", "float16", "bfloat16")
_INTEGERS = ("bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))


class Use(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    INOUT = "inout"


@attrs.frozen(eq=False)
class HostArray:
    dtype: str
    stored: NDArray[Any]  # NumPy has no bfloat16, so that is stored as its bits
    use: Use = Use.INPUT

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: str) -> "HostArray":
        return cls(dtype, np.zeros(shape, "uint16" if dtype == "bfloat16" else dtype), Use.OUTPUT)

    @classmethod
    def rounded(cls, values: ArrayLike, dtype: str, use: Use = Use.INPUT) -> "HostArray":
        if dtype != "bfloat16":
            return cls(dtype, np.array(values, dtype, order="C"), use)
        single = np.array(values, np.float32, order="C")
        bits = single.view(np.uint32).astype(np.int64)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return cls(dtype, np.where(np.isnan(single), 0x7FC0, nearest_even).astype(np.uint16), use)

    @property
    def values(self) -> NDArray[Any]:
        """A copy, with floats of every width as float64, which holds them exactly."""
        stored = self.stored
        if self.dtype == "bfloat16":
            stored = np.asarray(stored.astype(np.uint32) << np.uint32(16)).view(np.float32)
        with np.errstate(invalid="ignore"):  # Converting a signalling NaN would warn.
            return stored.astype(np.float64 if self.dtype in DTYPES else self.dtype)

    @property
    def bits(self) -> NDArray[Any]:
        return self.stored.view(f"u{self.stored.itemsize}")


class Probe:
    """Makes the arguments of one run. Draw anything random from `rng`, so that a run repeats."""

    def __init__(self, dtype: str, seed: int) -> None:
        self.dtype = dtype
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape: int, dtype: object = None) -> HostArray:
        """An input of standard normal values."""
        return self.input(self.rng.standard_normal(shape), dtype)

    def input(self, values: ArrayLike, dtype: object = None) -> HostArray:
        """An input. Floats are rounded to the dtype under test; integers stay as they are."""
        if isinstance(values, HostArray):
            values = values.values
        given = np.asarray(values).dtype
        default = self.dtype if given.kind == "f" else given
        return HostArray.rounded(values, dtype_name(default if dtype is None else dtype))

    def inout(self, values: ArrayLike, dtype: object = None) -> HostArray:
        """An input that the code updates in place, and so an output too."""
        return attrs.evolve(self.input(values, dtype), use=Use.INOUT)

    def output(self, *shape: int, dtype: object = None) -> HostArray:
        """An array that the code must write in full. It is poisoned before every run."""
        return HostArray.zeros(shape, dtype_name(self.dtype if dtype is None else dtype))


Probes = Callable[[Probe], Any]
Arguments = tuple[Any, ...]


def draw(probes: Probes, dtype: str, seed: int) -> Arguments:
    made = probes(Probe(dtype, seed))
    arguments = tuple(made) if isinstance(made, tuple | list) else (made,)
    for index, argument in enumerate(arguments):
        if not isinstance(argument, HostArray | np.generic | int | float | str | bytes | None):
            raise InputError(
                f"argument {index} of the probes is a {type(argument).__name__}; "
                "give a number, or an array from probe.normal, input, inout or output"
            )
    return arguments


def dtype_name(dtype: Any) -> str:
    """One name for a NumPy, CuPy or PyTorch dtype."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in DTYPES + _INTEGERS:
        raise InputError(f"the dtype {name} is not one of {', '.join(DTYPES)}, bool or an integer")
    return name


def digest_of(arguments: Sequence[Any]) -> str:
    def parts(argument: Any) -> object:
        if isinstance(argument, np.generic):
            argument = HostArray(argument.dtype.name, np.asarray(argument))
        if not isinstance(argument, HostArray):
            return argument
        content = hashlib.sha256(argument.stored.tobytes()).digest()
        return argument.use, argument.dtype, argument.stored.shape, content

    return hashlib.sha256(frame_value(list(map(parts, arguments)))).hexdigest()
