"""Hearing of each launch and copy as it is made, on the thread that makes it, through CUPTI."""

import ctypes
import re
import struct
from collections.abc import Callable
from ctypes import byref, c_char_p, c_uint32, c_void_p
from functools import cache, lru_cache
from typing import Any

from identity.cuda import cupti
from identity.cuda.background import UNHEARD

GRAPH = "cuGraphLaunch"
_DRIVER = 1  # CUPTI's domain for the driver's functions, which the runtime's launches pass too
_WRITES = re.compile(rb"cu(Launch(Cooperative)?Kernel(?!Multi)|GraphLaunch|Memcpy(?!DtoH)|Memset)")
_SHAPE = struct.Struct("<6I")
_Shape = ctypes.c_char * _SHAPE.size


class _Call(ctypes.Structure):
    """The beginning of a CUpti_CallbackData."""

    _fields_ = (
        ("is_exit", c_uint32),
        ("function", c_void_p),
        ("parameters", c_void_p),
        ("result", c_void_p),
        ("symbol", c_char_p),
    )


_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_uint32, ctypes.POINTER(_Call))


class Listener:
    """Calls `heard` with a kernel's symbol, grid and block, with GRAPH, or with None for a copy."""

    def __init__(self, heard: Callable[[str | None], None], ignored: str) -> None:
        self._heard, self._ignored = heard, ignored.encode()
        self._callback = _Callback(self._hear)
        self._subscriber = c_void_p()

    def start(self) -> None:
        """Raises CaptureError if there is no CUPTI, or if a profiler has it."""
        cupti.call("cuptiSubscribe", byref(self._subscriber), self._callback, None)
        for number in _functions():
            cupti.call("cuptiEnableCallback", 1, self._subscriber, _DRIVER, number)

    def stop(self) -> None:
        if subscriber := self._subscriber:
            self._subscriber = c_void_p()
            cupti.call("cuptiUnsubscribe", subscriber)

    def _hear(self, _: int, _domain: int, number: int, data: Any) -> None:
        call = data[0]
        if call.is_exit:
            return
        if b"Kernel" not in (name := _functions()[number]):
            self._heard(GRAPH if b"Graph" in name else None)
        elif (symbol := call.symbol) != self._ignored:
            # cuLaunchKernelEx has a pointer to the shape. The others have it after the function.
            shape = (
                c_void_p.from_address(call.parameters).value
                if b"Ex" in name
                else call.parameters + 8
            )
            self._heard(_described(symbol, _Shape.from_address(shape or 0).raw))


@lru_cache(maxsize=4096)
def _described(symbol: bytes | None, shape: bytes) -> str:
    name = (symbol or b"?").decode(errors="replace")
    return "{} <<<{}x{}x{}, {}x{}x{}>>>".format(name, *_SHAPE.unpack(shape))


@cache
def _functions() -> dict[int, bytes]:
    found, name = {}, c_char_p()
    for number in range(1, 2000):
        status = cupti.library().cuptiGetCallbackName(_DRIVER, number, byref(name))
        if (
            not status
            and name.value
            and _WRITES.match(name.value)
            and name.value.decode() != UNHEARD
        ):
            found[number] = name.value
    return found
