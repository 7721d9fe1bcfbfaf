"""A report as titled tables of plain text, for the terminal and the page alike."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from identity.audit.model import Report, Runtime, Source, StoreHealth
from identity.headers.manifest import locate
from identity.toolchain.job import Compiler

Row = tuple[str, ...]


class Section(NamedTuple):
    title: str
    rows: list[Row]
    header: Row = ()


def sections(report: Report, size: Callable[[float], str]) -> list[Section]:
    runtime = report.runtime
    libraries = [
        (lib.name, lib.version or "", lib.package or "", short(lib.sha256), lib.path)
        for lib in runtime.libraries
    ]
    compilers = [row for compiler in report.compilers for row in _compiler(compiler, "")]
    compilers += [row for other in report.other_compilers for row in _compiler(other, ", not used")]
    everything = [
        *(Section(f"Source {s.path}", list(_source(s, size))) for s in report.sources),
        Section("Machine", list(_machine(runtime, size))),
        Section("Compilers", compilers),
        Section("Libraries", libraries, ("name", "version", "package", "sha256", "path")),
        Section("Frameworks", list(runtime.frameworks.items())),
        Section("Environment", [*runtime.environment.items(), *runtime.placement.items()]),
        Section("Store", list(_store(report.store, size)) if report.store else []),
    ]
    return [section for section in everything if section.rows]


def short(sha256: str | None) -> str:
    return sha256[:12] if sha256 else "unknown"


def count(number: int, thing: str, things: str = "") -> str:
    return f"{number} {thing if number == 1 else things or thing + 's'}"


def _machine(runtime: Runtime, size: Callable[[float], str]) -> Iterator[Row]:
    host = runtime.host
    python = f", Python {host.python}" if host.python else ""
    yield "host", f"{host.name}: {host.system}, {host.machine}{python}"
    if driver := runtime.driver:
        versions = "CUDA {}.{}, kernel module {}".format(
            *driver.api, driver.kernel_module or "not shown"
        )
        yield "driver", f"{versions}, libcuda {short(driver.libcuda)}"
    else:
        yield "driver", "absent"
    for ordinal, gpu in enumerate(runtime.devices):
        traits = f"{gpu.arch}, {gpu.multiprocessors} multiprocessors, {size(gpu.memory)}"
        yield f"device {ordinal}", f"{gpu.name}: {traits}, {gpu.uuid}"
    if not runtime.devices:
        yield "devices", "none"


def _compiler(compiler: Compiler, note: str) -> Iterator[Row]:
    yield compiler.name, f"{compiler.version}, found by {compiler.found_by}{note}"
    for part in compiler.parts:
        yield f"  {part.name}", f"{short(part.sha256)}  {part.path or ''}"
    for name, value in compiler.environment.items():
        yield f"  {name}", value


def _source(source: Source, size: Callable[[float], str]) -> Iterator[Row]:
    yield (
        "build",
        " ".join((f"{source.kind} for {source.arch} by {source.compiler}", *source.options)),
    )
    if not (manifest := source.manifest):
        yield "artifact", "none: it does not compile"
        return
    origin = "compiled now" if source.origin == "compiled" else f"from the cache ({source.origin})"
    yield "artifact", f"{short(source.artifact)}, {size(source.size)}, {origin}"
    yield "key", short(source.key) if source.key else "none: it may not be cached"
    headers, absent = count(len(manifest.files), "header"), count(len(manifest.absent), "path")
    yield "manifest", f"{headers} read, {absent} that must stay absent"
    for root, folder in enumerate(source.roots):
        names = [name for name in manifest.files if name.startswith(f"{root}:")]
        if len(names) > 5:
            yield "", f"{count(len(names), 'header')} in {folder or os.curdir}"
        else:
            yield from (("", f"{manifest.files[n]:.12}  {locate(n, source.roots)}") for n in names)
    if source.reproduced is not None:
        yield "rebuild", "the same bytes" if source.reproduced else "not reproduced"
    if source.findings:
        yield "findings", ", ".join(dict.fromkeys(finding.code for finding in source.findings))


def _store(store: StoreHealth, size: Callable[[float], str]) -> Iterator[Row]:
    if store.path is None:
        yield "state", "turned off"
        return
    yield "path", store.path
    if store.problem:
        yield "state", f"refused: {store.problem}"
        return
    cap = f" of {size(store.cap)}" if store.cap else ""
    yield "state", f"private, {'writable' if store.writable else 'read-only'}"
    yield "size", f"{size(store.bytes)}{cap}, {size(store.free_bytes)} free"
    faults = f"{store.damaged} damaged, {count(store.io_errors, 'I/O error')}"
    yield "so far", f"{count(store.hits, 'hit')}, {count(store.misses, 'miss', 'misses')}, {faults}"
