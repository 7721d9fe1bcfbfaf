"""The seam to the CUDA driver. All calls but a few hot ones go through `call`."""

import contextlib
import re
import weakref
from functools import cache
from typing import Any

from identity.errors import DriverError

# Python's enums and those of the bindings both refuse a number in these words.
_UNKNOWN_NUMBER = re.compile(r"(\d+) is not a valid (CU\w+)")


class NewerAnswerError(DriverError):
    """The driver answered with a `number` of the enum `kind` that the bindings have no name for."""

    def __init__(self, function: str, kind: str, number: int) -> None:
        super().__init__(
            f"{function} answered with the {kind} {number}, which is newer than cuda-bindings; "
            "upgrade cuda-bindings",
            number if kind == "CUresult" else None,
        )
        self.kind, self.number = kind, number

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process pickles its error, and the default would call __init__ with the message.
        return DriverError, (str(self), self.code)


@cache
def api() -> Any:
    """`cuda.bindings.driver`, for its types and constants. Importing it takes 30 ms."""
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    """Call the driver. Returns None, the one result, or a tuple of them; raises DriverError."""
    function = getattr(api(), name)
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # There is no libcuda, or it lacks this function.
        raise DriverError(
            f"{name} is not available ({error}); install an NVIDIA driver for CUDA 12.4 or later"
        ) from error
    except ValueError as error:
        if unknown := _UNKNOWN_NUMBER.fullmatch(str(error)):
            raise NewerAnswerError(name, unknown[2], int(unknown[1])) from error
        raise
    except KeyError as error:
        match error.args:
            case [int(number)]:  # The bindings of CUDA 13.0 look a status up in a dict.
                raise NewerAnswerError(name, "CUresult", number) from error
        raise
    if status:
        raise DriverError(f"{name} failed: {status.name}", int(status))
    return results[0] if len(results) == 1 else tuple(results) or None


@cache
def newest(name: str, suffix: str) -> str:
    """The name of a function's current version.

    CUDA 12 keeps the plain name for an older version, which fails on graph edges that carry data.
    """
    return name + suffix if hasattr(api(), name + suffix) else name


def release_with(owner: object, function: str, handle: Any) -> None:
    """Call `function` on `handle` when `owner` is collected."""

    def release() -> None:
        with contextlib.suppress(DriverError):  # The context may have crashed or been destroyed.
            call(function, handle)

    weakref.finalize(owner, release).atexit = False
