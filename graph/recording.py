"""One capture, from just before it begins to its guard. Any framework's capture can drive it:

recording = Recording(stream, options)    # before the capture begins
recording.read()                          # just before it ends, while the graph can be seen
guard = recording.guard()                 # after it has ended
"""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from identity import device
from identity.cache import loading
from identity.cache.launching import Notebook, capture_info
from identity.errors import CaptureError, InputError
from identity.findings import Finding, Severity
from identity.graph import code, memory, nodes, probes, survey, watching
from identity.graph.allocations import Allocation
from identity.graph.guard import Guard, OnStale
from identity.graph.launches import LaunchSet, Other, brief
from identity.graph.manifests import Manifest, require_match
from identity.graph.recorder import Recorder, walk
from identity.policies import declared


class Options(NamedTuple):
    """The keywords that every `capture` takes."""

    watch: object = None
    on_stale: OnStale = "raise"
    expect: Manifest | LaunchSet | str | os.PathLike[str] | None = None
    pin_stream: bool = False
    policies: bool = True  # whether a change of policy makes the graph stale


class Recording:
    """Keeps nothing alive that it watches. Raises InputError if an option cannot be used."""

    def __init__(self, stream: int, options: Options) -> None:
        if options.on_stale not in ("raise", "warn") and not callable(options.on_stale):
            raise InputError(f'on_stale is "raise", "warn" or a function, not {options.on_stale!r}')
        expect = options.expect
        self._expect = LaunchSet.load(expect) if isinstance(expect, str | os.PathLike) else expect
        if not isinstance(self._expect, Manifest | LaunchSet | None):
            raise InputError(f"expect is a manifest, a launch set or a path, not {expect!r:.60}")
        self._stream, self._options = stream, options._replace(watch=None)
        self._watchers = watching.watchers(options.watch)
        self._names: dict[int, str] = {}
        self._departed: dict[int, tuple[Allocation, int]] = {}
        self._ties: dict[Allocation, object] = {}
        self._nodes: list[nodes.RawNode] | None = None
        self._place = survey.place()
        self._survey()
        self._notebook = Notebook()
        memory.scrub_stack()

    def _survey(self) -> None:
        adapters = memory.adapters().values()
        named: dict[int, tuple[str, object]] = {}
        for pair in survey.named(self._watchers):
            named.setdefault(id(pair[1]), pair)
        with memory.lock:
            for name, value in named.values():
                for address, allocation, owner in filter(None, (a.track(value) for a in adapters)):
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
        pool: tuple[int, int] | None = None,
        owned: Sequence[range] = (),
    ) -> Guard:
        """`pool` is the graph's PyTorch pool, and `owned` any other memory that it keeps alive.

        Raises CaptureError if the capture is empty or not as expected, and PolicyError.
        """
        if not self._nodes:
            raise CaptureError(
                f"the capture ({self._place}) is empty: nothing was launched on its stream"
            )
        launched = Counter(n.function for n in walk(self._nodes) if isinstance(n, nodes.RawKernel))
        modules = {module.handle: module for module in loading.modules()}
        ours = {
            (modules[f.module], f.symbol): n for f, n in launched.items() if f.module in modules
        }
        identities = code.identify([f for f in launched if f.module not in modules])
        identities |= {
            f: modules[f.module].artifact.identity for f in launched if f.module in modules
        }
        locator = partial(memory.Locator, pool, owned)
        with memory.lock:
            recorder = Recorder(self._nodes, locator(), self._names, identities, self._departed)
        launches, ordinal = recorder.launches, device.current_ordinal()
        declared.admit(probes.candidates(launches), ordinal)
        if self._expect is not None:
            require_match(self._expect, launches)
        policies = declared.live(ordinal)
        checks = [probes.context(), probes.code(ours)]
        if self._options.policies:
            checks.append(probes.policies(policies, launches, ordinal))
        if self._options.pin_stream:
            checks.append(probes.stream(self._stream, current_stream))
        return Guard(
            launches,
            list(recorder.bindings.values()),
            place=self._place,
            locator=locator,
            watchers=self._watchers,
            probes=checks,
            policies=policies,
            unbound=tuple(blind_spots(recorder)),
            on_stale=self._options.on_stale,
        )


def _note_departure(
    departed: dict[int, tuple[Allocation, int]], stream: int, allocation: Allocation, _: object
) -> None:
    if graph := capture_info(stream).graph:
        departed[allocation.start] = allocation, nodes.count(graph)


def blind_spots(recorder: Recorder) -> Iterator[Finding]:
    for address, user in recorder.unbound.items():
        yield Finding(
            "graph-unbound-address",
            f"{brief(user)} is given {address:#x}, which is in no allocation that the driver knows",
            remedy="If it is pageable host memory of yours, keep it alive, or pin it.",
        )
    for binding in recorder.bindings.values():
        if (allocation := binding.allocation).ownerless:
            yield Finding(
                "graph-ownerless-memory",
                f"{brief(next(iter(binding.users.values())))} uses {allocation.size} bytes at "
                f"{allocation.start:#x} that no Python object holds; C++ can free them unseen",
                severity=Severity.INFO,
            )
    for node in recorder.launches.walk():
        if isinstance(node, Other) and node.opaque:
            yield Finding(
                "graph-opaque-node", f"the {node.name} node cannot be seen into, so is not guarded"
            )
