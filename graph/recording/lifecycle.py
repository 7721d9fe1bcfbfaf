"""One capture, from just before it begins to its guard. Any framework's capture can drive it:

recording = Recording(stream, options)    # before the capture begins
recording.read()                          # just before it ends, while the graph can be seen
guard = recording.guard()                 # after it has ended
"""

import contextlib
import gc
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import attrs

from identity.cuda import device, nodes
from identity.errors import CaptureError, InputError
from identity.findings import Finding, Severity
from identity.graph.guard import monitors, watching
from identity.graph.guard.guard import Guard, OnStale
from identity.graph.launches import LaunchSet, Other, brief
from identity.graph.memory import locator
from identity.graph.memory.allocations import Allocation
from identity.graph.recording import variables
from identity.graph.recording.builder import Builder, walk
from identity.graph.recording.eager import Manifest, require_match
from identity.policies import declared
from identity.runtime import modules, registry
from identity.runtime.kernels import Notebook, capture_info


def _on_stale(given: OnStale) -> OnStale:
    if given not in ("raise", "warn") and not callable(given):
        raise InputError(f'on_stale is "raise", "warn" or a function, not {given!r}')
    return given


def _expected(given: object) -> Manifest | LaunchSet | None:
    if isinstance(given, str | os.PathLike):
        return LaunchSet.load(given)
    if not isinstance(given, Manifest | LaunchSet | None):
        raise InputError(f"expect is a manifest, a launch set or a path, not {given!r:.60}")
    return given


@attrs.frozen
class Options:
    """The keywords that every `capture` takes. Raises InputError if one cannot be used."""

    watch: watching.Watchers = attrs.field(default=None, converter=watching.watchers)
    on_stale: OnStale = attrs.field(default="raise", converter=_on_stale)
    expect: Manifest | LaunchSet | None = attrs.field(default=None, converter=_expected)
    pin_stream: bool = False
    policies: bool = True  # whether a change of policy makes the graph stale


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For the time from `read` to `guard`, which make enough objects to set off a full collection.

    That is slow, and a graph that dies in one breaks the capture.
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
        self._nodes: list[nodes.RawNode] | None = None
        self._place = variables.place()
        locator.track_young()
        self._survey()
        self._notebook = Notebook()
        locator.scrub_stack()

    def _survey(self) -> None:
        adapters = locator.adapters().values()
        named: dict[int, tuple[str, object]] = {}
        for pair in variables.named(self._options.watch):
            named.setdefault(id(pair[1]), pair)
        with locator.lock:
            for adapter, (name, value) in product(adapters, named.values()):
                if tracked := adapter.track(value):
                    address, allocation, owner = tracked
                    self._names.setdefault(address, name)
                    note = partial(_note_departure, self._departed, self._stream, allocation)
                    self._ties[allocation] = weakref.ref(owner, note)

    def read(self) -> None:
        """Raises CaptureError if the stream's capture has been broken."""
        self._notebook.close()
        self._ties.clear()
        graph = capture_info(self._stream).graph
        if graph is None:
            raise CaptureError(
                f"the capture ({self._place}) was broken by a call that cannot be captured, such "
                "as one that waits for the device"
            )
        self._nodes = nodes.read(graph, self._notebook.notes)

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
        launched = Counter(n.function for n in walk(self._nodes) if isinstance(n, nodes.RawKernel))
        loaded = {module.handle: module for module in modules.modules()}
        ours = {(loaded[f.module], f.symbol): n for f, n in launched.items() if f.module in loaded}
        identities = registry.identify([f for f in launched if f.module not in loaded])
        identities |= {
            f: loaded[f.module].artifact.identity for f in launched if f.module in loaded
        }
        new_locator = partial(locator.Locator, pools, owned)
        with locator.lock:
            builder = Builder(self._nodes, new_locator(), self._names, identities, self._departed)
        launches, ordinal = builder.launches, device.current_ordinal()
        declared.admit(monitors.candidates(launches), ordinal)
        if self._options.expect is not None:
            require_match(self._options.expect, launches)
        policies = declared.live(ordinal)
        checks = [monitors.context(selects_device=bool(pools)), monitors.code(ours)]
        if any(allocation.ownerless for allocation in builder.bindings):
            checks.append(locator.adapters()["torch"].OWNERLESS)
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


def _note_departure(
    departed: dict[int, tuple[Allocation, int]], stream: int, allocation: Allocation, _: object
) -> None:
    if graph := capture_info(stream).graph:
        departed[allocation.start] = allocation, nodes.count(graph)


def blind_spots(builder: Builder) -> Iterator[Finding]:
    for address, user in builder.unbound.items():
        yield Finding(
            "graph-unbound-address",
            f"{brief(user)} is given {address:#x}, which is in no allocation that the driver knows",
            remedy="If it is pageable host memory of yours, keep it alive, or pin it.",
        )
    for binding in builder.bindings.values():
        if (allocation := binding.allocation).ownerless:
            yield Finding(
                "graph-ownerless-memory",
                f"{brief(next(iter(binding.users.values())))} uses {allocation.size} bytes at "
                f"{allocation.start:#x} that no Python object holds; C++ can free them unseen",
                severity=Severity.INFO,
            )
    for node in builder.launches.walk():
        if isinstance(node, Other) and node.opaque:
            yield Finding(
                "graph-opaque-node", f"the {node.name} node cannot be seen into, so is not guarded"
            )
