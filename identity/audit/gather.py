"""Making a report."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import filterfalse

from identity.audit.checks import general, installs
from identity.audit.collect import (
    environment,
    hardware,
    inside,
    ledger,
    mapped,
    packages,
    process,
    sources,
    store,
)
from identity.audit.model import Graph, Host, Live, Report, Runtime, Source
from identity.cache.local import store as stores
from identity.errors import ToolchainError
from identity.findings import Finding
from identity.records import replace
from identity.toolchain import releases
from identity.toolchain.job import Compiler


def report(pid: int | None = None) -> Report:
    """The report of this process, or of another as far as it shows from outside.

    It loads no compiler, imports no framework and does not initialise CUDA.
    """
    return from_inside() if pid is None else _of_process(process.other(pid), None)


def from_inside(graphs: Iterable[Graph] | None = None) -> Report:
    """The report of this process. `graphs`, if given, replaces those that are alive."""
    live = inside.live(graphs)  # This comes first, because reading a policy may load libraries.
    return _of_process(process.this(), live)


def _of_process(subject: process.Process, live: Live | None) -> Report:
    runtime, findings = _observe(subject, hardware.seen_by(subject), live)
    draft = Report(runtime, compilers=inside.compilers() if live else (), pid=subject.pid)
    return _finish(draft, findings, with_store=live is not None)


def runtime() -> Runtime:
    """What can change results in this process: the core of `report()`."""
    live, subject = inside.live(), process.this()
    return _observe(subject, hardware.seen_by(subject), live)[0]


def of_machine(
    builds: Sequence[sources.Build] = (),
    compiler: str = "nvrtc",
    then: Callable[[sources.Build, Source], Source] = lambda _, source: source,
) -> Report:
    """What a compile would use here, and what it makes of each build, passed through `then`."""
    hashes, findings = stores.for_compiling().hashes, list[Finding]()
    wanted = sorted({build["compiler"] for build in builds} or {compiler})
    # One waits for the driver and the other for programs, so they run side by side.
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(sources.others, wanted, hashes)
        gpus = hardware.here()
    try:
        tools = {name: sources.toolchain_for(name, hashes) for name in wanted}
    except ToolchainError as error:
        if builds:
            raise
        tools = {}
        findings.append(Finding("compiler-missing", str(error), remedy="Install it to compile."))
    # We look before any compile, because a miss may map libraries that a hit does not.
    runtime, observed = _observe(process.this(), gpus, None)

    # With IDENTITY_NO_COMPILER there is no compiler here, so only the imported artifacts name one.
    compilers: list[Compiler | None] = [t.compiler for t in tools.values() if t.compiler.parts]

    def audit(build: sources.Build) -> Source:
        chosen = tools[build["compiler"]]
        if not gpus.devices:
            build, note = sources.with_target(build, chosen)
            findings.extend(filter(None, [note]))
        source, made_by = sources.audit(build, chosen)
        compilers.append(made_by)
        return then(build, source)

    audited = sources.in_parallel(audit, builds)
    findings.sort(key=str)
    for chosen in tools.values():
        findings += releases.mismatches(chosen)
    other_compilers, of_others = others.result()
    draft = Report(
        runtime,
        compilers=sources.distinct(compilers),
        sources=audited,
        other_compilers=other_compilers,
    )
    return _finish(draft, [*observed, *findings, *of_others], with_store=True)


def _observe(
    subject: process.Process, gpus: hardware.Hardware, live: Live | None
) -> tuple[Runtime, list[Finding]]:
    installed = packages.Packages(subject)
    libraries, findings = mapped.libraries(subject, installed, stores.for_compiling().hashes)
    findings += installs.stub_drivers(hardware.stubs_of(subject, gpus))
    frameworks = installed.frameworks()
    if subject.pid == os.getpid():
        frameworks = packages.as_imported(frameworks)
    driver = gpus.driver
    if driver and len(own := [lib for lib in libraries if lib.name == "libcuda"]) == 1:
        driver = replace(driver, libcuda=own[0].sha256, libcuda_path=own[0].path)
    system = os.uname()
    runtime = Runtime(
        live=live,
        environment=environment.pick(subject.environment, environment.AFFECT_RESULTS),
        libraries=tuple(filterfalse(mapped.is_helper, libraries)),
        frameworks=frameworks,
        driver=driver,
        devices=gpus.devices,
        host=Host(
            system.machine, subject.python, system.nodename, f"{system.sysname} {system.release}"
        ),
        placement=environment.pick(subject.environment, environment.PLACEMENT),
        helpers=tuple(filter(mapped.is_helper, libraries)),
    )
    return runtime, findings


def _finish(draft: Report, findings: list[Finding], *, with_store: bool) -> Report:
    draft = replace(draft, store=store.health(stores.for_compiling()) if with_store else None)
    draft = replace(draft, ledger=ledger.observe() if with_store else None)
    of_sources = [finding for source in draft.built for finding in source.findings]
    return replace(
        draft,
        findings=general.worst_first([*of_sources, *findings, *general.check(draft)]),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
    )
