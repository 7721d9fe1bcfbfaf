"""The calling thread's CUDA context."""

from collections.abc import Callable
from functools import partial

from identity.cuda import device
from identity.cuda.driver import api, call


def current() -> int:
    """The context's handle; 0 if the thread has none."""
    return int(call("cuCtxGetCurrent"))


def number(handle: int) -> int:
    """The driver reuses a destroyed context's handle, but never its number."""
    return int(call("cuCtxGetId", handle))


def number_reader() -> Callable[[], object]:
    """Reads the current context's number. It bypasses `call`, which would treble its cost."""
    return partial(api().cuCtxGetId, api().CUcontext(0))


def enter() -> int:
    """The current context. A thread that has none is given the first device's primary one."""
    ordinal = device.current_ordinal()
    if not current():
        call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal)))
    return current()


def wait() -> None:
    """Wait for every stream. Raises DriverError if a kernel has ever crashed in this context."""
    call("cuCtxSynchronize")
