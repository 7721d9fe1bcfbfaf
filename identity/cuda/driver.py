"""The seam to the CUDA driver: every call goes through `call`."""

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
    except RuntimeError as error:  # no libcuda, or one that lacks this function
        raise DriverError(
            f"{name} is not available ({error}); install an NVIDIA driver for CUDA 12.4 or later"
        ) from error
    if status:
        raise DriverError(f"{name} failed: {status.name}", int(status))
    return results[0] if len(results) == 1 else tuple(results) or None
