"""One capture, from just before it begins to its guard. Any framework's capture can drive it.

Make a Recording before the capture begins. Call `read` just before it ends, while the graph can
still be seen through its stream, and `guard` after it has ended. `capturing` does so in order.
"""

import contextlib
import gc
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from identity.cuda import device, graphs
from identity.cuda.nodes import RawKernel, RawNode, walk
from identity.cuda.streams import capture_info
from identity.errors import CaptureError
from identity.graph import places
from identity.graph.guard import loans, monitors, unloads, watching
from identity.graph.guard.changes import Checks
from identity.graph.guard.guard import Guard
from identity.graph.guard.guarded import keeping_graphs
from identity.graph.memory import allocations, locator
from identity.graph.memory.allocations import Usage
from identity.graph.recording import variables
from identity.graph.recording.arrays import Arrays
from identity.graph.recording.builder import Builder, blind_spots
from identity.graph.recording.eager import require_match
from identity.graph.recording.options import Options
from identity.graph.recording.stack import scrub_stack
from identity.policies import declared
from identity.runtime import registry
from identity.runtime.kernels import NoteTaker
from identity.runtime.registry import Loader

if TYPE_CHECKING:
    from identity.graph.memory.torch_trace import Tracer


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A dead graph that is collected during a capture breaks it.

    We make enough objects there to start a collection that the program alone would not have had.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Recording:
    """Keeps nothing alive that it watches. `tracer` tells what the capture allocates."""

    def __init__(self, stream: int, options: Options, tracer: "Tracer | None" = None) -> None:
        self._stream, self._options, self._tracer = stream, options, tracer
        self._watch = watching.watchers(options.watch)
        self._nodes: list[RawNode] | None = None
        self._place = places.of_capture()
        locator.track_young()
        self._arrays = Arrays(stream, self._watch.values)
        self._learning = None
        undo = contextlib.ExitStack()
        self.close = weakref.finalize(self, undo.close)  # A capture may never reach its end.
        undo.enter_context(without_collections())
        if "torch" in sys.modules:
            from identity.graph.dependencies.learning import Learning

            self._learning = Learning(self._arrays.track)
            undo.callback(self._learning.close)
        if tracer:
            tracer.start()
            undo.callback(tracer.stop)
        self._note_taker = NoteTaker()
        scrub_stack()

    def read(self) -> None:
        """Raises CaptureError if the stream's capture has been broken."""
        self._note_taker.close()
        graph = capture_info(self._stream).graph
        if graph is None:
            raise CaptureError(
                f"the capture ({self._place}) was broken by a call that cannot be captured, such "
                "as one that waits for the device"
            )
        learnt = self._learning and self._learning.stop(self._watch.living(), variables.holders)
        self._arrays.stop(learnt or {})
        self._nodes = graphs.read(graph)

    @property
    def empty(self) -> bool:
        return not self._nodes

    def guard(
        self,
        current_stream: Callable[[], int],
        pools: Sequence[tuple[int, int]] = (),
        owned: Sequence[range] = (),
    ) -> Guard:
        """`pools` are those of a PyTorch graph, and `owned` any other memory that it keeps alive.

        Raises CaptureError if the capture is empty or not as expected, and PolicyError.
        """
        try:
            return self._guard(current_stream, pools, owned)
        finally:
            self.close()

    def _guard(
        self,
        current_stream: Callable[[], int],
        pools: Sequence[tuple[int, int]],
        owned: Sequence[range],
    ) -> Guard:
        if not self._nodes:
            raise CaptureError(
                f"the capture ({self._place}) is empty: nothing was launched on its stream"
            )
        options, arrays = self._options, self._arrays
        launched = Counter(n.function for n in walk(self._nodes) if isinstance(n, RawKernel))
        code = registry.identify(list(launched))
        ours = {
            (loaded.owner, function.symbol): count
            for function, count in launched.items()
            if (loaded := registry.get(function.module, Loader.IDENTITY))
        }
        new_locator = partial(locator.Locator, pools, owned)
        with allocations.lock:
            notes = self._note_taker.notes
            builder = Builder(
                self._nodes, new_locator(), arrays.names, code, arrays.departed, notes
            )
        launches, ordinal = builder.launches, device.current_ordinal()
        declared.admit(monitors.candidates(launches), ordinal)
        if options.expect is not None:
            require_match(options.expect, launches)
        bindings, policies = list(builder.bindings.values()), declared.live(ordinal)
        arrays.name(bindings, len(launches))
        checks = Checks([monitors.context(selects_device=bool(pools)), monitors.code(ours)], [])
        checks.firm.append(unloads.monitor(launched))
        checks.doubts.append(loans.monitor(bindings, arrays.names))
        if options.policies is not False:
            checks.firm.append(monitors.policies(policies, launches, ordinal))
        if options.pin_stream:
            checks.firm.append(monitors.stream(self._stream, current_stream))
        gradients: Callable[[], list[Any]] = list
        unbound = list(blind_spots(builder))
        if self._learning:
            from identity.graph.recording import torch as for_torch

            usage = Usage(bindings, builder.own)
            learnt = self._learning.finish(usage)
            gradients = partial(for_torch.gradients, learnt.gradients)
            unbound += learnt.unreadable
            for_torch.add_objects(checks, learnt, usage)
            for_torch.add_settings(checks, learnt, launches, options.policies)
            trace = self._tracer and self._tracer.read(pools[0])
            order = trace and for_torch.order(pools[0], trace, builder, arrays.names, self._place)
            for_torch.add_memory(checks, bindings, order or None)
        return Guard(
            launches,
            bindings,
            place=self._place,
            locator=new_locator,
            watchers=self._watch.values,
            monitors=[*checks.firm, *checks.doubts] if options.strict else checks.firm,
            doubts=() if options.strict else checks.doubts,
            policies=policies,
            unbound=tuple(unbound),
            on_stale=options.on_stale,
            gradients=gradients,
        )


@contextlib.contextmanager
def capturing(
    recording: Recording,
    *,
    begin: Callable[[], None],
    end: Callable[[], None],
    finish: Callable[[], None],
    discard: Callable[[], None],
) -> Iterator[None]:
    """Run the block as a capture, which is ended whatever happens, so that the next one works.

    `begin` and `end` raise CaptureError. `finish` makes the guard. `discard` is called if anything
    fails after the capture has begun.
    """
    with keeping_graphs(), contextlib.closing(recording):
        begin()
        try:
            try:
                yield
                recording.read()
            except BaseException:
                with contextlib.suppress(CaptureError):  # The first error is the one to report.
                    end()
                raise
            end()
            finish()
        except BaseException:
            discard()
            raise
