"""From what was collected of a process to its runtime, and from runtimes to a finished report."""

import contextlib
import os
from datetime import UTC, datetime
from itertools import filterfalse

from identity.audit.checks import general, installs
from identity.audit.collect import cpu, environment, hardware, ledger, mapped, packages, store
from identity.audit.collect.process import Process
from identity.audit.model import VERSION, Host, Live, Report, Runtime
from identity.cache.local import store as stores
from identity.files import FileHashes
from identity.findings import Finding
from identity.libraries import Binary
from identity.records import replace


class Observer:
    """Reads the files that a process names. It remembers their content for the next time."""

    def __init__(self) -> None:
        self._hashes = stores.for_compiling().hashes
        self._contents = mapped.Contents()

    def observe(
        self,
        subject: Process,
        gpus: hardware.Hardware,
        live: Live | None = None,
        versions: dict[str, str] | None = None,
    ) -> tuple[Runtime, list[Finding]]:
        """`versions` are those of the frameworks that it imported."""
        installed = packages.Packages(subject)
        libraries, findings = mapped.libraries(subject, installed, self._hashes, self._contents)
        findings += installs.stub_drivers(hardware.stubs_of(subject, gpus))
        driver = gpus.driver
        if driver and len(own := [lib for lib in libraries if lib.name == "libcuda"]) == 1:
            driver = replace(driver, libcuda=own[0].sha256, libcuda_path=own[0].path)
        placement = environment.placement(subject.environment)
        runtime = Runtime(
            live=live and _completed(live, subject, self._hashes),
            environment=environment.pick(subject.environment, lambda name: name not in placement),
            libraries=tuple(filterfalse(mapped.is_helper, libraries)),
            frameworks=packages.as_imported(installed.frameworks(), versions or {}),
            driver=driver,
            devices=gpus.devices,
            host=_host(subject),
            placement=placement,
            helpers=tuple(filter(mapped.is_helper, libraries)),
            version=VERSION,
            patterns=subject.patterns,
        )
        return runtime, findings


def finish(draft: Report, findings: list[Finding], *, with_store: bool) -> Report:
    draft = replace(draft, store=store.health(stores.for_compiling()) if with_store else None)
    draft = replace(draft, ledger=ledger.observe() if with_store else None)
    of_sources = [finding for source in draft.built for finding in source.findings]
    return replace(
        draft,
        findings=general.worst_first([*of_sources, *findings, *general.check(draft)]),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _host(subject: Process) -> Host:
    system = os.uname()
    release = f"{system.sysname} {system.release}"
    return Host(system.machine, subject.python, system.nodename, release, cpu.features())


def _completed(live: Live, subject: Process, hashes: FileHashes) -> Live:
    """With its tools hashed, and without the extension modules that are among its libraries."""

    def hashed(tool: Binary) -> Binary:
        with contextlib.suppress(OSError):
            return replace(tool, sha256=hashes.sha256(f"{subject.root}{tool.path}"))
        return tool

    modules = live.modules and tuple(
        module
        for module in live.modules
        if not module.path.endswith(".so")
        or os.path.realpath(module.path) not in subject.with_device_code
    )
    return replace(live, tools=live.tools and tuple(map(hashed, live.tools)), modules=modules)
