"""One capture, from just before it begins to its guard. Any framework's capture can drive it.

Make a Recording before the capture begins. Call `read` just before it ends, while the graph can
still be seen through its stream, and `guard` after it has ended. `capturing` does so in order.
"""

import contextlib
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

from identity.cuda import device, graphs
from identity.cuda.nodes import RawKernel, RawNode, walk
from identity.cuda.streams import capture_info
from identity.errors import CaptureError
from identity.graph.guard import monitors
from identity.graph.guard.changes import Monitor
from identity.graph.guard.guard import Guard
from identity.graph.guard.guarded import keeping_graphs
from identity.graph.memory import allocations, locator
from identity.graph.memory.allocations import Allocation
from identity.graph.recording import variables
from identity.graph.recording.builder import Builder, blind_spots
from identity.graph.recording.eager import require_match
from identity.graph.recording.options import Options
from identity.graph.recording.stack import scrub_stack
from identity.policies import declared
from identity.runtime import registry
from identity.runtime.kernels import NoteTaker
from identity.runtime.registry import Loader


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Turns the collector off. `read` and `guard` make enough objects to start a full collection.

    A full collection is slow, and a graph that dies in one breaks the capture.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Recording:
    """Keeps nothing alive that it watches."""

    def __init__(self, stream: int, options: Options) -> None:
        self._stream, self._options = stream, options
        self._names: dict[int, str] = {}
        self._departed: dict[int, tuple[Allocation, int]] = {}
        self._ties: dict[Allocation, object] = {}
        self._nodes: list[RawNode] | None = None
        self._place = variables.place()
        locator.track_young()
        self._name_arrays()
        self._note_taker = NoteTaker()
        scrub_stack()

    def _name_arrays(self) -> None:
        adapters = locator.adapters().values()
        named: dict[int, tuple[str, object]] = {}
        for pair in variables.named(self._options.watch):
            named.setdefault(id(pair[1]), pair)
        with allocations.lock:
            for adapter, (name, value) in product(adapters, named.values()):
                if tracked := adapter.track(value):
                    address, allocation, owner = tracked
                    self._names.setdefault(address, name)
                    note = partial(_note_departure, self._departed, self._stream, allocation)
                    self._ties[allocation] = weakref.ref(owner, note)

    def read(self) -> None:
        """Raises CaptureError if the stream's capture has been broken."""
        self._note_taker.close()
        self._ties.clear()
        graph = capture_info(self._stream).graph
        if graph is None:
            raise CaptureError(
                f"the capture ({self._place}) was broken by a call that cannot be captured, such "
                "as one that waits for the device"
            )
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
        if not self._nodes:
            raise CaptureError(
                f"the capture ({self._place}) is empty: nothing was launched on its stream"
            )
        launched = Counter(n.function for n in walk(self._nodes) if isinstance(n, RawKernel))
        code = registry.identify(list(launched))
        ours = {
            (loaded.owner, function.symbol): count
            for function, count in launched.items()
            if (loaded := registry.get(function.module, Loader.IDENTITY))
        }
        new_locator = partial(locator.Locator, pools, owned)
        with allocations.lock:
            builder = Builder(
                self._nodes,
                new_locator(),
                self._names,
                code,
                self._departed,
                self._note_taker.notes,
            )
        launches, ordinal = builder.launches, device.current_ordinal()
        declared.admit(monitors.candidates(launches), ordinal)
        if self._options.expect is not None:
            require_match(self._options.expect, launches)
        policies = declared.live(ordinal)
        checks = [monitors.context(selects_device=bool(pools)), monitors.code(ours)]
        if any(allocation.ownerless for allocation in builder.bindings):
            from identity.graph.memory import torch_blocks

            checks.append(Monitor([torch_blocks.epoch], torch_blocks.catch_up))
        if self._options.policies:
            checks.append(monitors.policies(policies, launches, ordinal))
        if self._options.pin_stream:
            checks.append(monitors.stream(self._stream, current_stream))
        return Guard(
            launches,
            list(builder.bindings.values()),
            place=self._place,
            locator=new_locator,
            watchers=self._options.watch,
            monitors=checks,
            policies=policies,
            unbound=tuple(blind_spots(builder)),
            on_stale=self._options.on_stale,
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
    with keeping_graphs(), contextlib.ExitStack() as stack:
        begin()
        try:
            try:
                yield
                stack.enter_context(without_collections())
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


def _note_departure(
    departed: dict[int, tuple[Allocation, int]], stream: int, allocation: Allocation, _: object
) -> None:
    if graph := capture_info(stream).graph:
        departed[allocation.start] = allocation, graphs.count(graph)
