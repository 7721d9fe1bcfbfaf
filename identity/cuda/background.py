"""Memory and launches that the program must not notice: no wait, and no harm to a capture."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from identity.cuda import contexts, graphs, streams
from identity.cuda.driver import api, call
from identity.cuda.images import Image

UNHEARD = "cuLaunchKernelEx_ptsz"
_PORTABLE_AND_MAPPED, _LEGACY_STREAM = 3, 1


class _LaunchShape(ctypes.Structure):
    """A CUlaunchConfig."""

    _fields_ = (
        *((name, ctypes.c_uint) for name in ("blocks", "y", "z", "threads", "ty", "tz", "shared")),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class Context:
    """A device's primary context. Its memory is never freed, since freeing waits for the device."""

    def __init__(self, ordinal: int) -> None:
        call("cuInit", 0)
        self._handle = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))
        with self._entered():
            self._stream = streams.Stream()

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        # Only in the relaxed mode may a thread allocate while any stream is being captured.
        relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with contextlib.ExitStack() as undo:
            call("cuCtxPushCurrent", self._handle)
            undo.callback(call, "cuCtxPopCurrent")
            mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
            undo.callback(call, "cuThreadExchangeStreamCaptureMode", mode)
            yield

    def kernel(
        self, cubin: bytes, symbol: str, threads: int, argument: Any
    ) -> Callable[[int, int], None]:
        """Gives `launch(blocks, stream)`. The kernel's one argument is what that buffer holds."""
        with self._entered():
            function = call("cuModuleGetFunction", Image(cubin).handle, symbol.encode())
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        shape = _LaunchShape(1, 1, 1, threads, 1, 1)
        given = ctypes.byref(shape), ctypes.c_void_p(int(function)), pointers, None
        # A listener does not hear this variant, and its arguments are converted only once.
        direct = ctypes.CDLL("libcuda.so.1")[UNHEARD]

        def launch(blocks: int, stream: int) -> None:
            shape.blocks, shape.stream = blocks, stream or _LEGACY_STREAM
            if direct(*given):  # This is rare, so we do not ask each time whose context is current.
                with self._entered():
                    sizes = blocks, 1, 1, threads, 1, 1, 0
                    call("cuLaunchKernel", function, *sizes, stream, ctypes.addressof(pointers), 0)

        return launch

    def zeros(self, size: int) -> int:
        """The address of that many bytes on the device."""
        with self._entered():
            address = call("cuMemAlloc", size)
            call("cuMemsetD8Async", address, 0, size, self._stream.handle)
            call("cuStreamSynchronize", self._stream.handle)
        return int(address)

    def host_zeros(self, size: int) -> int:
        """The address of that many bytes on the host, which kernels can write."""
        with self._entered():
            address = int(call("cuMemHostAlloc", size, _PORTABLE_AND_MAPPED))
        ctypes.memset(address, 0, size)
        return address

    def copy_to_host(self, target: int, source: int, size: int, stream: int) -> None:
        is_current = contexts.current() == int(self._handle)
        with contextlib.nullcontext() if is_current else self._entered():
            call("cuMemcpyDtoHAsync", target, source, size, stream)


def hide_last_launch(stream: int) -> None:
    """Leave it out of what is read of the graph that this stream is capturing."""
    graph, frontier = streams.capture_info(stream)
    if graph:
        graphs.hidden.setdefault(int(graph), set()).update(map(int, frontier))
