"""What a report holds. The identity digest covers every field that is not incidental."""

from collections.abc import Callable, Mapping
from functools import cached_property

import attrs

from identity.artifacts import Kind
from identity.audit import packing
from identity.choices import Choice
from identity.cuda.device import Device, Driver
from identity.errors import InputError
from identity.findings import Finding, Severity
from identity.graph.launches import LaunchSet
from identity.headers.manifest import Manifest
from identity.libraries import Binary
from identity.policies.declared import LivePolicy
from identity.policies.ledger.entries import Entry
from identity.records import added, digest, incidental, label, or_unknown, record, replace
from identity.toolchain.job import Compiler

VERSION = 2


@record("identity.host")
class Host:
    machine: str
    python: str | None  # "3.12"; None for a process that is not Python
    name: str = incidental()
    system: str = incidental()
    # The CPU's vendor, and the instruction sets by which maths libraries choose their code.
    cpu: tuple[str, ...] | None = added(default=None)


@record("identity.library")
class Library:
    """A mapped library. Its version is only a name for its content."""

    name: str = label()
    sha256: str | None = or_unknown()
    version: str | None = incidental()
    package: str | None = incidental()
    path: str = incidental()
    # The digest of the sections that are loaded. Two builds of one extension share it, although
    # nvcc writes the names of its temporary files into each.
    code: str | None = added(default=None, role=incidental)


@record("identity.loaded-kernel")
class Kernel:
    """A kernel that a framework compiled and loaded."""

    loader: str = label()
    name: str = label()
    code: str | None = or_unknown()
    tuned: bool = incidental(default=False)  # loaded by an autotuner, perhaps only to be timed


@record("identity.python-module")
class Module:
    """One of the project's own files of Python, as it was imported. The script is `__main__`."""

    name: str = label()
    sha256: str | None = or_unknown()
    path: str = incidental()


@record("identity.stale-replays")
class StaleReplays:
    """The replays of one graph that went ahead although it was stale."""

    cause: str
    count: int
    place: str = incidental()


@record("identity.source")
class Source:
    """One source, built for one target. Of a framework's own artifact, only the output is known."""

    name: str = label()
    arch: str = label()
    kind: Kind
    compiler: str = ""
    options: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    sha256: str | None = None  # of the text as the compiler got it
    manifest: Manifest | None = None
    key: str | None = or_unknown(default=None)
    artifact: str | None = or_unknown(default=None)  # SHA-256; None if it failed or is missing
    size: int = incidental(default=0)
    origin: str | None = incidental(default=None)
    path: str = incidental(default="")
    roots: tuple[str, ...] = incidental(default=())  # the folders that the manifest refers to
    findings: tuple[Finding, ...] = incidental(default=())
    reproduced: bool | None = incidental(default=None)  # None unless it was rebuilt

    def __attrs_post_init__(self) -> None:
        roots = {str(number) for number in range(len(self.roots))}
        for name in self.manifest.files if self.manifest else ():
            if name.partition(":")[0] not in roots:
                raise InputError(f"the header {name!r} of {self.name} is in none of its roots")


@record("identity.audited-graph")
class Graph:
    launches: LaunchSet
    place: str = incidental()  # file and line of the capture

    @cached_property
    def parts(self) -> list[list[packing.Part]]:
        return list(map(packing.split, self.launches))

    @cached_property
    def digest(self) -> str:
        return packing.digest_of(self.parts)


@record("identity.live")
class Live:
    """What only the process itself can tell. A part that is None was not recorded."""

    policies: tuple[LivePolicy, ...]
    artifacts: tuple[Source, ...]  # those that are loaded
    graphs: tuple[Graph, ...]  # those that are guarded, oldest first
    settings: Mapping[str, str] | None = added(default=None)  # of frameworks, beside the policies
    stale: tuple[StaleReplays, ...] | None = added(default=None)
    # The rest is recorded only under `install`.
    kernels: tuple[Kernel, ...] | None = added(default=None)
    tools: tuple[Binary, ...] | None = added(default=None)  # what Triton compiles with
    modules: tuple[Module, ...] | None = added(default=None)
    # The values that settings and variables had earlier in the run.
    history: Mapping[str, tuple[str, ...]] | None = added(default=None)
    choices: tuple[Choice, ...] | None = added(default=None)  # those made by timing
    # What the integrations could not cache or record. A guard's warnings are here in any case.
    findings: tuple[Finding, ...] = added(default=(), role=incidental)


@record("identity.runtime")
class Runtime:
    """What can change results in one process."""

    live: Live | None  # None unless the report was made inside the process
    environment: Mapping[str, str]
    libraries: tuple[Library, ...]
    frameworks: Mapping[str, str]
    driver: Driver | None
    devices: tuple[Device, ...]
    host: Host
    placement: Mapping[str, str] = incidental()  # variables that only say where things are
    # Libraries that are loaded on demand, and either only observe or come with the driver.
    helpers: tuple[Library, ...] = incidental(default=())
    version: int = added(default=1)  # of the report's format, which decides what it can hold
    # The site's own patterns of variables that were looked for, from its rules.
    patterns: tuple[str, ...] = added(default=(), role=incidental)


@record("identity.worker")
class Worker:
    """What the processes that a script started in one way have run, with one set of settings."""

    runtime: Runtime
    role: str = incidental()  # such as "serve.py" or "a fork of train.py"


@record("identity.store-health")
class StoreHealth:
    path: str | None  # None if the cache is turned off
    problem: str | None = None  # why it was refused
    writable: bool = False
    free_bytes: int = 0
    bytes: int = 0
    cap: int = 0
    hits: int = 0
    misses: int = 0
    damaged: int = 0
    io_errors: int = 0
    write_problem: str | None = added(default=None)  # why it cannot take another entry
    lock_problem: str | None = added(default=None)


@record("identity.remote-health")
class RemoteHealth:
    url: str | None  # None if it was not used or was refused, since it may then hold a secret
    used: bool = True  # False if the cache is turned off
    setting_problem: str | None = None
    key_problem: str | None = None
    read_problem: str | None = None
    write_problem: str | None = None  # A write is tried only by a signer who can read.
    signer: str | None = None  # the first digits of the id of this machine's key
    is_new: bool = False  # It is a folder that this signer's first push would create.
    listed: int = 0  # the entries that were listed
    more: bool = False  # whether it holds objects that were not listed
    trusted: int = 0  # those that were read, and are whole
    untrusted: Mapping[str, int] = attrs.Factory(dict)  # counts, by signer
    damaged: Mapping[str, str] = attrs.Factory(dict)  # reasons, by path


@record("identity.audited-ledger")
class LedgerState:
    path: str
    entries: tuple[Entry, ...] = ()  # the results that stand
    problem: str | None = None  # why it cannot be read


@record("identity.report")
class Report:
    runtime: Runtime
    compilers: tuple[Compiler, ...] = ()  # those that the sources use, or would
    sources: tuple[Source, ...] = ()
    other_compilers: tuple[Compiler, ...] = incidental(default=())
    store: StoreHealth | None = incidental(default=None)  # None for another process
    ledger: LedgerState | None = incidental(default=None)
    findings: tuple[Finding, ...] = incidental(default=())  # the sources' too; worst first
    pid: int | None = incidental(default=None)  # None for an audit of the machine
    created: str = incidental(default="")
    workers: tuple[Worker, ...] | None = added(default=None)  # None unless under `identity run`
    # The folder of its trace, a slash, and how the names of that run's files begin.
    trace: str | None = added(default=None, role=incidental)
    # None unless one is set, and this is an audit of the machine or of a build.
    remote: RemoteHealth | None = added(default=None, role=incidental)

    @property
    def digest(self) -> str:
        if self.runtime.version == 1:
            return digest(self)
        return digest(self.with_launches(lambda graph: graph.digest))

    @property
    def runtimes(self) -> tuple[Runtime, ...]:
        """That of the process, and then those of its workers."""
        return self.runtime, *(worker.runtime for worker in self.workers or ())

    @property
    def built(self) -> tuple[Source, ...]:
        """The sources that were audited, and the artifacts that are loaded."""
        loaded = (runtime.live.artifacts for runtime in self.runtimes if runtime.live)
        return sum(loaded, self.sources)

    def with_runtimes(self, change: Callable[[Runtime], Runtime]) -> "Report":
        workers = self.workers and tuple(
            replace(worker, runtime=change(worker.runtime)) for worker in self.workers
        )
        return replace(self, runtime=change(self.runtime), workers=workers)

    def with_launches(self, stand_in: Callable[[Graph], object]) -> "Report":
        """A copy, only to be digested or encoded, with a stand-in for each graph's launches."""

        def change(runtime: Runtime) -> Runtime:
            if not (live := runtime.live):
                return runtime
            graphs = tuple(replace(graph, launches=stand_in(graph)) for graph in live.graphs)
            return replace(runtime, live=replace(live, graphs=graphs))

        return self.with_runtimes(change)

    @property
    def has_errors(self) -> bool:
        return any(finding.severity is Severity.ERROR for finding in self.findings)
