"""What a report holds. The identity digest covers every field that is not incidental."""

from collections.abc import Mapping

from identity.artifacts import Kind
from identity.cuda.device import Device, Driver
from identity.errors import InputError
from identity.findings import Finding, Severity
from identity.graph.launches import LaunchSet
from identity.headers.manifest import Manifest
from identity.policies.declared import LivePolicy
from identity.policies.ledger.entries import Entry
from identity.records import added, digest, incidental, label, or_unknown, record
from identity.toolchain.job import Compiler


@record("identity.host")
class Host:
    machine: str
    python: str | None  # "3.12"; None for a process that is not Python
    name: str = incidental()
    system: str = incidental()


@record("identity.library")
class Library:
    """A mapped library. Its version is only a name for its content."""

    name: str = label()
    sha256: str | None = or_unknown()
    version: str | None = incidental()
    package: str | None = incidental()
    path: str = incidental()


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
    artifact: str | None = or_unknown(default=None)  # SHA-256; None if it does not compile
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


@record("identity.live")
class Live:
    """What only the process itself can tell."""

    policies: tuple[LivePolicy, ...]
    artifacts: tuple[Source, ...]  # those that are loaded
    graphs: tuple[Graph, ...]  # those that are guarded, oldest first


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

    @property
    def digest(self) -> str:
        return digest(self)

    @property
    def built(self) -> tuple[Source, ...]:
        """The sources that were audited, and the artifacts that are loaded."""
        return self.sources + (self.runtime.live.artifacts if self.runtime.live else ())

    @property
    def has_errors(self) -> bool:
        return any(finding.severity is Severity.ERROR for finding in self.findings)
