"""Which code a captured kernel is."""

from collections.abc import Callable
from typing import NamedTuple

from identity.policies.routes import Code


class Function(NamedTuple):
    handle: int  # CUfunction
    module: int  # CUmodule
    symbol: str


# Integrations add to this. Each is asked in turn about a kernel that is not from one of our
# artifacts, once a capture, and answers None for one that it does not know.
identifiers: list[Callable[[Function], Code | None]] = []


def identify(function: Function) -> Code | None:
    return next(filter(None, (identifier(function) for identifier in identifiers)), None)
