"""Streams, and the state of a capture on one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from identity.cuda.driver import api, call, newest, release_with
from identity.errors import InputError


class Stream:
    """A stream that can be captured."""

    def __init__(self) -> None:
        self.handle = int(call("cuStreamCreate", api().CUstream_flags.CU_STREAM_NON_BLOCKING))
        release_with(self, "cuStreamDestroy", self.handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def handle_of(stream: Any) -> int:
    """The driver's handle for a PyTorch, CuPy, cuda.core or raw stream."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, int | api().CUstream):
        return int(stream)
    raise InputError(f"a {type(stream).__name__} is not a CUDA stream")


class CaptureInfo(NamedTuple):
    graph: Any | None  # None unless the stream is capturing, and nothing has gone wrong
    frontier: Sequence[Any]  # the nodes that the stream's next work would depend on


def capture_info(stream: int) -> CaptureInfo:
    status, _, graph, frontier, *_ = call(newest("cuStreamGetCaptureInfo", "_v3"), stream)
    active = status == api().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    return CaptureInfo(graph, frontier) if active else CaptureInfo(None, ())
