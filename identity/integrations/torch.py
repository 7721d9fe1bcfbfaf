"""Every torch.cuda.CUDAGraph is recorded at capture, and checked at replay.

The class's methods are wrapped. PyTorch 2.14's global hooks would not do: they swallow exceptions,
and the one for a capture's end runs when its graph can no longer be seen through the stream.
"""

import gc
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from identity import torch_internals
from identity.errors import CaptureError, PolicyError, warn
from identity.graph import places
from identity.graph import torch as guarded
from identity.graph.guard.guard import Guard, live
from identity.graph.memory import allocations, torch_blocks
from identity.graph.memory import torch as torch_memory
from identity.graph.recording.lifecycle import Recording
from identity.graph.recording.options import Options
from identity.patching import Unrecognised, wrap
from identity.torch_internals import modules

_OLDEST = (2, 11)
# Nobody asked for this graph to be guarded, so a change of PyTorch's settings is only warned of.
_DEFAULTS: dict[str, Any] = {"policies": None}

Method = Callable[..., Any]
# A failure is kept as text and reported after the capture has ended, because the program may have
# turned warnings into errors.
_Failure = str

_ours: weakref.WeakSet[Guard] = weakref.WeakSet()  # the guards that `install` made
_waiting: list[Any] = []  # finalisers that take the hooks off later


def attach(options: dict[str, Any], torch: Any, undo: ExitStack) -> None:
    if torch.__version__ < _OLDEST or torch.version.hip:
        raise Unrecognised(
            "guarding graphs needs PyTorch {}.{} or later, for CUDA".format(*_OLDEST)
        )
    cls = torch.cuda.CUDAGraph
    methods: dict[str, Method] = {
        "capture_begin": partial(_capture_begin, options),
        "capture_end": _capture_end,
        "replay": _replay,
        "reset": _reset,
    }
    for name, around in methods.items():
        wrap(undo, cls, name, around)
        torch_internals.hide_from_dynamo()(getattr(cls, name))
    modules.hook_assignments()(undo, _assigned)
    wrap(undo, gc, "freeze", partial(_freeze, torch))
    while _waiting:
        _waiting.pop().detach()
    undo.callback(_unhook_frees)


def _assigned(module: object, name: str, value: object) -> None:
    if owners := sys.modules.get("identity.graph.dependencies.owners"):  # A capture imports it.
        owners.note_assignment(module, name, value)


def _unhook_frees() -> None:
    """A graph from `capture` is checked after `uninstall` too, so its hooks stay until it dies."""
    for guard in live():
        if guard not in _ours and any(b.allocation.ownerless for b in guard.bindings):
            _waiting.append(weakref.finalize(guard, _unhook_frees))
            _waiting[-1].atexit = False
            return
    torch_blocks.unhook()


def _capture_begin(
    options: dict[str, Any], original: Method, graph: Any, /, *arguments: Any, **keywords: Any
) -> None:
    recording: Recording | _Failure | None = None
    # `capture` records its own graphs, with its own keywords.
    if not isinstance(graph, guarded.Graph):
        try:
            recording = guarded.begin(Options(**_DEFAULTS | options))
        except Exception as error:
            recording = _describe(error)
    with ExitStack() as on_failure:
        if isinstance(recording, Recording):
            on_failure.callback(recording.close)
        original(graph, *arguments, **keywords)
        on_failure.pop_all()
    _forget(graph)
    graph._recording = recording


def _capture_end(original: Method, graph: Any) -> None:
    recording: Recording | _Failure | None = vars(graph).pop("_recording", None)
    if isinstance(recording, Recording):
        with closing(recording):
            failure = _end_and_guard(original, graph, recording)
    else:
        original(graph)
        failure = recording
    if failure:
        graph._guarded_replay = None
        message = f"the graph captured at {places.of_capture()} is not guarded"
        warn(f"{message}: recording it failed with {failure}", once=message)


def _end_and_guard(original: Method, graph: Any, recording: Recording) -> _Failure | None:
    failure = None
    try:
        recording.read()
    except Exception as error:
        failure = _describe(error)
    original(graph)
    graph._guarded_replay = None
    try:
        # Inductor captures an empty graph, just to keep its pool alive.
        if not failure and not recording.empty:
            graph.guard = guarded.finish(recording, graph)
            graph._guarded_replay = graph.guard.replay
            _ours.add(graph.guard)
    except PolicyError as refusal:
        # Each replay raises this, because raising here would leave PyTorch on the capture stream.
        graph._guarded_replay = partial(_refuse, str(refusal))
    except Exception as error:
        failure = _describe(error)
    return failure


def _describe(error: Exception) -> _Failure:
    return f"{type(error).__name__}: {error}"


def _refuse(reason: str, *_: object) -> None:
    raise PolicyError(reason)


def _replay(original: Method, graph: Any) -> None:
    try:
        replay = graph._guarded_replay
    except AttributeError:
        replay = None
        if not isinstance(graph, guarded.Graph):
            warn("a graph that was not captured under install() is not guarded", once=_replay)
    if replay:
        replay(original, graph)
    else:
        original(graph)


def _reset(original: Method, graph: Any) -> None:
    original(graph)
    torch_blocks.graph_ended()
    _forget(graph)
    graph._guarded_replay = None


def _freeze(torch: Any, original: Method) -> None:
    """Servers freeze the collector before they capture, which hides their tensors from a search."""
    if torch.cuda.is_initialized():
        # If tensors cannot be tracked, each capture will report that.
        with allocations.lock, suppress(CaptureError):
            torch_memory.track_all(gc.get_objects())
    original()


def _forget(graph: Any) -> None:
    for name in ("guard", "_recording", "_guarded_replay"):
        vars(graph).pop(name, None)
