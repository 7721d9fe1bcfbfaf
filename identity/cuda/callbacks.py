"""Hearing of each launch and copy as it is made, on the thread that makes it, through CUPTI."""

import ctypes
import re
import struct
from collections.abc import Callable
from ctypes import byref, c_char_p, c_uint32, c_void_p
from functools import cache

from identity.cuda import cupti

_DRIVER = 1  # CUPTI's domain for the driver's functions, which the runtime's launches pass too
_WRITES = re.compile(rb"cu(Launch(Cooperative)?Kernel(?!Multi)|GraphLaunch|Memcpy(?!DtoH)|Memset)")
_DATA = struct.Struct("<I12xQ8xQ")  # of a CUpti_CallbackData: the site, parameters and symbol
_SHAPE = struct.Struct("<6I")
_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_uint32, c_void_p)


class Listener:
    """Calls `heard` with a kernel's symbol, grid and block, or with None for any other write."""

    def __init__(self, heard: Callable[[str | None], None]) -> None:
        self._heard = heard
        self._callback = _Callback(self._hear)
        self._subscriber = c_void_p()

    @property
    def is_on(self) -> bool:
        return bool(self._subscriber)

    def start(self) -> None:
        """Raises CaptureError if there is no CUPTI, or if a profiler has it."""
        cupti.call("cuptiSubscribe", byref(self._subscriber), self._callback, None)
        for number in _functions():
            cupti.call("cuptiEnableCallback", 1, self._subscriber, _DRIVER, number)

    def stop(self) -> None:
        if subscriber := self._subscriber:
            self._subscriber = c_void_p()
            cupti.call("cuptiUnsubscribe", subscriber)

    def _hear(self, _: int, _domain: int, number: int, data: int) -> None:
        is_exit, parameters, symbol = _DATA.unpack(ctypes.string_at(data, _DATA.size))
        if is_exit:
            return
        if b"Kernel" not in (name := _functions()[number]):
            self._heard(None)
            return
        # cuLaunchKernelEx has a pointer to the shape. The others have it after the function.
        shape = c_void_p.from_address(parameters).value if b"Ex" in name else parameters + 8
        sizes = _SHAPE.unpack(ctypes.string_at(shape or 0, _SHAPE.size))
        kernel = ctypes.string_at(symbol).decode(errors="replace") if symbol else "?"
        self._heard("{} <<<{}x{}x{}, {}x{}x{}>>>".format(kernel, *sizes))


@cache
def _functions() -> dict[int, bytes]:
    found, name = {}, c_char_p()
    for number in range(1, 2000):
        status = cupti.library().cuptiGetCallbackName(_DRIVER, number, byref(name))
        if not status and name.value and _WRITES.match(name.value):
            found[number] = name.value
    return found
