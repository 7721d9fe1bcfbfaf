"""Which code a captured kernel is."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from identity.policies.routes import Code


class Function(NamedTuple):
    handle: int  # CUfunction
    module: int  # CUmodule
    symbol: str


# Integrations add to this. Each is asked once a capture, about all the kernels that are still
# unknown, since searching libraries for many names costs little more than for one.
identifiers: list[Callable[[Sequence[Function]], Mapping[Function, Code | None]]] = []


def identify(functions: Sequence[Function]) -> dict[Function, Code]:
    """The code of those that some integration knows."""
    known: dict[Function, Code] = {}
    for identifier in identifiers:
        if unknown := [function for function in functions if function not in known]:
            answers = identifier(unknown)
            known |= {f: code for f in unknown if (code := answers.get(f))}
    return known
