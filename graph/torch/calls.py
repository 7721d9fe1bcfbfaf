"""The calls into torch.cuda that a capture and `Graphed` make. Nothing here decides anything."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from identity import torch_internals
from identity.errors import CaptureError, warn
from identity.graph.recording.stack import scrub_stack

DEVICE = "cuda"

is_available = torch.cuda.is_available
new_graph, new_pool, new_stream = (
    torch.cuda.CUDAGraph,
    torch.cuda.graph_pool_handle,
    torch.cuda.Stream,
)
current_stream, on_device = torch.cuda.current_stream, torch.cuda.device


def stream_reader() -> Callable[[], int]:
    return partial(torch_internals.raw_stream(), torch.cuda.current_device())


@contextlib.contextmanager
def forked_to(stream: Any) -> Iterator[None]:
    """Run the block on `stream`, in order with the work on the current one."""
    caller = torch.cuda.current_stream()
    stream.wait_stream(caller)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        caller.wait_stream(stream)


class Capture:
    """A torch.cuda.graph. `begin` and `end` raise RuntimeError, and each has its own undoing."""

    def __init__(self, graph: Any, pool: Any, *arguments: Any, **keywords: Any) -> None:
        self._plain, self._pool = torch.cuda.graph(graph, pool, *arguments, **keywords), pool
        self.stream, self._on_stream = torch_internals.capture_stream(self._plain)

    def begin(self) -> None:
        self._plain.__enter__()

    def end(self) -> None:
        self._plain.__exit__(None, None, None)

    def undo_begin(self, previous_stream: Any) -> None:
        torch.cuda.set_stream(previous_stream)

    def undo_end(self) -> None:
        """PyTorch leaves its pool, its stream and its random generator in capture mode."""
        self._on_stream.__exit__(None, None, None)
        pool = getattr(self._pool, "id", self._pool)
        try:
            with contextlib.suppress(RuntimeError):  # PyTorch may have got this far itself.
                torch_internals.release_pool()(self.stream.device.index, pool)
        except CaptureError as error:  # Raising this would hide why the capture failed.
            warn(str(error))
        # The generator raises until some capture has ended.
        with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.zeros(1, device=DEVICE)


def scrub_autograd_stack() -> None:
    """A backward pass launches from autograd's thread for the device, which has its own stack."""
    leaf = torch.empty((), device=DEVICE, requires_grad=True)
    torch.autograd.grad(_ScrubOnBackward.apply(leaf), leaf)


class _ScrubOnBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(_: Any, tensor: Any) -> Any:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(_: Any, gradient: Any) -> Any:
        scrub_stack()
        return gradient
