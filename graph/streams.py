"""Capturing and guarding the work on a cuda.core, CuPy or raw stream."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from identity.cuda.driver import api, call
from identity.errors import CaptureError, DriverError
from identity.graph.guard.guard import Guarded, keeping_graphs
from identity.graph.recording.lifecycle import Options, Recording, without_collections
from identity.runtime.kernels import stream_handle


class Graph(Guarded):
    """A guarded CUDA graph. It owns the arrays that CuPy made during its capture."""

    def __init__(self, stream: object) -> None:
        self._stream = stream  # kept alive, since it is where replays go by default
        self._handle = stream_handle(stream)
        self._target = [self._handle]  # where the replay that is being checked is to go
        self._executable: Any = None
        self._owned: list[tuple[range, object]] = []

    def replay(self, stream: object = None) -> None:
        """Check, then launch on `stream`, by default the one that was captured."""
        handle = self._target[0] = self._handle if stream is None else stream_handle(stream)
        try:
            self.guard.before_replay()
        finally:
            self._target[0] = self._handle
        call("cuGraphLaunch", self._executable, handle)

    def _finish(self, recording: Recording, captured: Any) -> None:
        target = self._target
        guard = recording.guard(lambda: target[0], owned=[span for span, _ in self._owned])
        # Memory that the graph allocates and does not free would make a second launch fail.
        flags = api().CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
        self._executable = call("cuGraphInstantiate", captured, flags)
        weakref.finalize(self, _destroy, self._executable).atexit = False
        self._guard = guard


def _destroy(executable: Any) -> None:
    with contextlib.suppress(DriverError):  # its context went first
        call("cuGraphExecDestroy", executable)


def capture(stream: object, **options: Any) -> contextlib.AbstractContextManager[Graph]:
    """Capture what is launched on `stream` into a guarded graph.

    Takes `watch`, `on_stale`, `expect`, `pin_stream` and `policies`. Raises CaptureError if the
    capture fails, is empty or is not as expected, and PolicyError if a policy refuses it.
    """
    return _capturing(Graph(stream), Options(**options))


@contextlib.contextmanager
def _capturing(graph: Graph, options: Options) -> Iterator[Graph]:
    handle = graph._handle
    recording = Recording(handle, options)
    with keeping_graphs(), contextlib.ExitStack() as stack:
        if "cupy" in sys.modules:
            from identity.graph.memory.cupy import private_pool

            stack.enter_context(private_pool(graph._stream, handle, graph._owned))
        try:
            # Relaxed, as CuPy's and cuda.core's own captures are: both allocate while they capture.
            mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            call("cuStreamBeginCapture", handle, mode)
        except DriverError as error:
            raise CaptureError(
                f"the stream cannot be captured ({error}); it must be one that you created, "
                "and not be capturing already"
            ) from error
        try:
            yield graph
            stack.enter_context(without_collections())
            recording.read()
        except BaseException:
            with contextlib.suppress(DriverError):
                call("cuGraphDestroy", call("cuStreamEndCapture", handle))
            raise
        try:
            captured = call("cuStreamEndCapture", handle)
        except DriverError as error:
            raise CaptureError(f"the capture failed: {error}") from error
        stack.callback(call, "cuGraphDestroy", captured)
        graph._finish(recording, captured)
