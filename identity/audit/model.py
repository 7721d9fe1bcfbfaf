"""What a report holds. The identity digest covers every field that is not incidental."""

from collections.abc import Mapping

from identity.artifacts import Kind
from identity.device import Device, Driver
from identity.findings import Finding
from identity.headers.manifest import Manifest
from identity.records import digest, incidental, label, or_unknown, record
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


@record("identity.runtime")
class Runtime:
    """What can change results in one process."""

    environment: Mapping[str, str]
    libraries: tuple[Library, ...]
    frameworks: Mapping[str, str]
    driver: Driver | None
    devices: tuple[Device, ...]
    host: Host
    placement: Mapping[str, str] = incidental()  # variables that only say where things are


@record("identity.source")
class Source:
    """One source, built for one target."""

    name: str = label()
    arch: str = label()
    kind: Kind
    compiler: str
    options: tuple[str, ...]
    names: tuple[str, ...]
    sha256: str | None = or_unknown(default=None)  # of the text as the compiler got it
    manifest: Manifest | None = None
    key: str | None = or_unknown(default=None)
    artifact: str | None = or_unknown(default=None)  # SHA-256; None if it does not compile
    size: int = incidental(default=0)
    origin: str | None = incidental(default=None)
    path: str = incidental(default="")
    roots: tuple[str, ...] = incidental(default=())  # the folders that the manifest refers to
    findings: tuple[Finding, ...] = incidental(default=())
    reproduced: bool | None = incidental(default=None)  # None unless it was rebuilt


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


@record("identity.report")
class Report:
    runtime: Runtime
    compilers: tuple[Compiler, ...] = ()  # those that the sources use, or would
    sources: tuple[Source, ...] = ()
    other_compilers: tuple[Compiler, ...] = incidental(default=())
    store: StoreHealth | None = incidental(default=None)  # None for another process
    findings: tuple[Finding, ...] = incidental(default=())  # the sources' too; worst first
    pid: int = incidental(default=0)
    created: str = incidental(default="")

    @property
    def digest(self) -> str:
        return digest(self)
