"""The seam to the CUDA driver: every call goes through `call`."""

import contextlib
import weakref
from functools import cache
from typing import Any

from identity.errors import DriverError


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
