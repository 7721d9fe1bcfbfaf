"""Guarded CUDA graphs for PyTorch."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import attrs
import torch

from identity.errors import CaptureError, InputError
from identity.graph.guard.guard import Guard, Guarded, keeping_graphs
from identity.graph.memory.locator import scrub_stack
from identity.graph.memory.torch import graph_ended
from identity.graph.recording.lifecycle import Options, Recording, without_collections

__all__ = ["Graph", "begin", "capture", "finish"]


class Graph(Guarded, torch.cuda.CUDAGraph):  # type: ignore[misc]
    """A torch.cuda.CUDAGraph that checks before it replays."""

    def replay(self, *arguments: Any, **keywords: Any) -> Any:
        (self._guard or self.guard).before_replay()
        return super().replay(*arguments, **keywords)  # a user's subclass may take some

    def reset(self) -> None:
        self._guard = None
        super().reset()
        graph_ended()


def begin(options: Options, stream: Any = None) -> Recording:
    """Call this just before `capture_begin`, and its result's `read` just before `capture_end`."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        leaf = torch.empty((), device="cuda", requires_grad=True)
        torch.autograd.grad(_ScrubOnBackward.apply(leaf), leaf)
    return Recording((stream or torch.cuda.current_stream()).cuda_stream, options)


def finish(recording: Recording, graph: Any) -> Guard:
    """The guard for a CUDAGraph whose capture has just ended. It needs no `keep_graph`."""
    current = partial(torch._C._cuda_getCurrentRawStream, torch.cuda.current_device())
    weakref.finalize(graph, graph_ended)
    # Later releases also keep each MemPool alive that the capture allocated from.
    pools = [graph.pool(), *getattr(graph, "pools", list)()]
    return recording.guard(current, pools=[tuple(pool) for pool in pools])


class _ScrubOnBackward(torch.autograd.Function):  # type: ignore[misc]
    """A backward pass launches from autograd's thread for the device, which has its own stack."""

    @staticmethod
    def forward(_: Any, tensor: Any) -> Any:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(_: Any, gradient: Any) -> Any:
        scrub_stack()
        return gradient


def capture(
    cuda_graph: Any = None,
    pool: Any = None,
    stream: Any = None,
    capture_error_mode: str = "global",
    **keywords: Any,
) -> contextlib.AbstractContextManager[Graph]:
    """torch.cuda.graph with a guard. Gives `cuda_graph`, whose `replay` now checks, or a new graph.

    Also takes `watch`, `on_stale`, `expect`, `pin_stream` and `policies`. Raises CaptureError if
    the capture fails, is empty or is not as expected, and PolicyError if a policy refuses it.
    """
    ours = attrs.fields_dict(Options).keys() & keywords
    options = Options(**{name: keywords.pop(name) for name in ours})
    if not isinstance(cuda_graph, torch.cuda.CUDAGraph | None):
        given = type(cuda_graph).__name__
        raise InputError(f"the first argument is a CUDAGraph, not a {given}; did you mean watch=?")
    if not torch.cuda.is_available():
        raise CaptureError("capturing a graph needs a GPU, and PyTorch finds none")
    graph: Any = Graph() if cuda_graph is None else cuda_graph
    graph.__class__ = _guarded(graph.__class__)
    # Chosen here, since a graph whose capture failed will not say which pool it has to give back.
    pool = pool or torch.cuda.graph_pool_handle()
    plain = torch.cuda.graph(graph, pool, stream, capture_error_mode, **keywords)
    return _capturing(graph, plain, getattr(pool, "id", pool), options)


@cache
def _guarded(cls: type) -> type:
    if issubclass(cls, Graph):
        return cls
    return Graph if cls is torch.cuda.CUDAGraph else type(cls.__name__, (Graph, cls), {})


@contextlib.contextmanager
def _capturing(graph: Graph, plain: Any, pool: Any, options: Options) -> Iterator[Graph]:
    before = torch.cuda.current_stream()
    device = torch.cuda.device(plain.capture_stream.device)
    with keeping_graphs(), device, contextlib.ExitStack() as stack:
        recording = begin(options, plain.capture_stream)
        try:
            plain.__enter__()
        except RuntimeError as error:
            torch.cuda.set_stream(before)
            raise CaptureError(f"the capture could not begin: {error}") from error
        try:
            yield graph
            stack.enter_context(without_collections())
            recording.read()
        except BaseException:
            with contextlib.suppress(CaptureError):
                _end(plain, pool)
            graph.reset()
            raise
        _end(plain, pool)
        try:
            graph._guard = finish(recording, graph)
        except BaseException:
            graph.reset()
            raise


def _end(plain: Any, pool: Any) -> None:
    """End the capture. If that fails, undo what PyTorch leaves half done."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # we raise instead
            plain.__exit__(None, None, None)
    except RuntimeError as error:
        device = torch.cuda.current_device()
        with contextlib.suppress(RuntimeError):  # unless it got this far itself
            torch._C._cuda_endAllocateToPool(device, pool)
            torch._C._cuda_releasePool(device, pool)
        plain.stream_ctx.__exit__(None, None, None)
        # The random generator stays in capture mode, and raises, until some capture has ended.
        with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.zeros(1, device="cuda")
        raise CaptureError(f"the capture failed: {str(error).splitlines()[0]}") from error
