"""Memory and launches that the program must not notice: no wait, and no harm to a capture."""

import contextlib
import ctypes
from collections.abc import Iterator

from identity.cuda import graphs, streams
from identity.cuda.driver import api, call
from identity.cuda.images import Image

_PORTABLE_AND_MAPPED = 3


class Context:
    """A device's primary context. Its memory is never freed, since freeing waits for the device."""

    def __init__(self, ordinal: int) -> None:
        call("cuInit", 0)
        self._handle = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))
        self._number = int(self._handle)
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

    def function(self, cubin: bytes, symbol: str) -> object:
        with self._entered():
            return call("cuModuleGetFunction", Image(cubin).handle, symbol.encode())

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

    def launch(
        self, function: object, blocks: int, threads: int, stream: int, parameters: int
    ) -> None:
        """`parameters` is the address of an array of pointers to the kernel's arguments."""
        self._call(
            "cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0
        )

    def copy_to_host(self, target: int, source: int, size: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync", target, source, size, stream)

    def _call(self, name: str, *arguments: object) -> None:
        if int(call("cuCtxGetCurrent")) == self._number:
            call(name, *arguments)
        else:
            with self._entered():
                call(name, *arguments)


def hide_last_launch(stream: int) -> None:
    """Leave it out of what is read of the graph that this stream is capturing."""
    graph, frontier = streams.capture_info(stream)
    if graph:
        graphs.hidden.setdefault(int(graph), set()).update(map(int, frontier))
