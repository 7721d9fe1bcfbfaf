"""What each kind of storage does for a transport."""

import time
from typing import NamedTuple, Protocol

from identity.errors import StoreError


class Unreachable(StoreError):
    """The remote did not do what it was asked, or not in time. The text names the cause."""


class Object(NamedTuple):
    name: str
    size: int
    modified: float  # seconds since the epoch


class Listing(NamedTuple):
    objects: list[Object]
    more: bool  # whether a limit ended it early


class Storage(Protocol):
    """Names are relative to the remote's root. No call starts anything after its deadline."""

    def list(self, prefix: str, most: int, deadline: float) -> Listing:
        """At most `most` of the objects below `prefix`, which ends with a slash.

        Raises FileNotFoundError if the root is a folder that does not exist.
        """

    def get(self, name: str, most: int, deadline: float) -> bytes | None: ...

    def put(self, name: str, data: bytes, deadline: float) -> None: ...

    def remove(self, name: str, deadline: float) -> None: ...


def time_left(deadline: float) -> float:
    """Raises TimeoutError if there is none."""
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left
