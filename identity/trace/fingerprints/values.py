"""A fingerprint that is known, or that a device is still working out."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

MASK = (1 << 64) - 1
GOLDEN = 0x9E3779B97F4A7C15
# For each board that a captured graph writes, the board and index to which one replay was copied.
Copies = Mapping[Any, tuple[Any, int]]


class Pending(Protocol):
    def poll(self) -> int | None:
        """The value, or None if it has not arrived. This never calls the driver."""

    def replayed(self, copies: Copies) -> "Pending":
        """What this value, which was taken during a capture, is in one replay."""


Value = int | Pending | None  # None if the tensor could not be read


class Combined(NamedTuple):
    """The fingerprint of a tensor which is made of several, as a sparse one is."""

    form: str
    parts: Sequence[int | Pending]

    def poll(self) -> int | None:
        values = [part if isinstance(part, int) else part.poll() for part in self.parts]
        return None if None in values else of_text(f"{self.form}{values}")

    def replayed(self, copies: Copies) -> "Combined":
        parts = [part if isinstance(part, int) else part.replayed(copies) for part in self.parts]
        return Combined(self.form, parts)


def replayed(value: Value, copies: Copies) -> Value:
    return value if value is None or isinstance(value, int) else value.replayed(copies)


def of_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def of_text(text: str) -> int:
    return of_bytes(text.encode(errors="backslashreplace"))


@lru_cache(maxsize=4096)
def form_and_seed(dtype: object, shape: Sequence[int]) -> tuple[str, int]:
    """The form is such as "float32[4, 8]"."""
    form = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
    return form, of_text(form)
