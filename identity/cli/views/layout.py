"""A report as titled tables of plain text, for the terminal and the page alike."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from identity.audit.comparison.changes import Change, remedies, spell
from identity.audit.comparison.groups import Comparison
from identity.audit.model import (
    LedgerState,
    Library,
    Live,
    RemoteHealth,
    Report,
    Runtime,
    Source,
    StoreHealth,
    Worker,
)
from identity.cli.terminal import size
from identity.graph.launches import brief
from identity.headers.manifest import locate
from identity.text import count, some
from identity.toolchain.job import Compiler

Row = tuple[str, ...]

_HEADERS_LISTED = 5  # This many are listed for one folder. The JSON form has them all.


class Section(NamedTuple):
    title: str
    rows: Sequence[Row]
    header: Row = ()
    notes: Sequence[str] = ()


def sections(report: Report) -> list[Section]:
    runtime = report.runtime
    compilers = [row for compiler in report.compilers for row in _compiler(compiler)]
    compilers += [_unused(compiler) for compiler in report.other_compilers]
    everything = [
        *(Section(f"Source {s.path}", list(_source(s))) for s in report.sources),
        *(_live(runtime.live) if runtime.live else ()),
        Section("Machine", list(_machine(runtime, report.pid))),
        Section("Compilers", compilers),
        _libraries(runtime.libraries + runtime.helpers),
        Section("Frameworks", list(runtime.frameworks.items())),
        Section("Environment", [*runtime.environment.items(), *runtime.placement.items()]),
        *(part for worker in report.workers or () for part in _worker(worker, runtime)),
        *([_ledger(report.ledger)] if report.ledger else []),
        Section("Store", list(_store(report.store)) if report.store else []),
        Section("Remote", list(_remote(report.remote)) if report.remote else []),
    ]
    return [section for section in everything if section.rows]


def differences(changes: Sequence[Change], before: str, after: str) -> list[Section]:
    def section(title: str, belongs: Callable[[Change], bool]) -> Section:
        chosen = list(filter(belongs, changes))
        rows = [(c.area, c.subject, c.before, c.after) for c in chosen]
        return Section(title, rows, ("", "", before, after), remedies(chosen))

    everything = [
        section("Can change results", lambda c: c.matters and not c.unknown),
        section("Unknown", lambda c: c.matters and c.unknown),
        section("Cannot change results", lambda c: c.recorded and not c.matters),
        section("Not recorded in one report", lambda c: not c.recorded),
    ]
    return [section for section in everything if section.rows]


def short(sha256: str | None) -> str:
    return sha256[:12] if sha256 else "unknown"


def _libraries(libraries: Sequence[Library]) -> Section:
    rows = [
        (lib.name, lib.version or "", lib.package or "", short(lib.sha256), lib.path)
        for lib in libraries
    ]
    return Section("Libraries", rows, ("name", "version", "package", "sha256", "path"))


def _worker(worker: Worker, main: Runtime) -> Iterator[Section]:
    """What it has that the job's first process does not."""

    def parts(runtime: Runtime) -> list[Section]:
        variables = Section("Environment", list(runtime.environment.items()))
        of_live = _live(runtime.live) if runtime.live else ()
        return [*of_live, _libraries(runtime.libraries), variables]

    shown = {(section.title, row) for section in parts(main) for row in section.rows}
    for section in parts(worker.runtime):
        rows = [row for row in section.rows if (section.title, row) not in shown]
        yield section._replace(title=f"Worker {worker.role}: {section.title}", rows=rows)


def _machine(runtime: Runtime, pid: int | None) -> Iterator[Row]:
    host = runtime.host
    python = f", Python {host.python}" if host.python else ""
    yield "host", f"{host.name}: {host.system}, {host.machine}{python}"
    if host.cpu:
        yield "cpu", " ".join(host.cpu)
    if pid:
        yield "process", f"{pid}{'' if runtime.live else ', seen from outside'}"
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
    if pid and not runtime.libraries:
        yield "libraries", "none of CUDA's is loaded"


def _compiler(compiler: Compiler) -> Iterator[Row]:
    yield compiler.name, f"{compiler.version}, found by {compiler.found_by}"
    for part in compiler.parts:
        yield f"  {part.name}", f"{short(part.sha256)}  {part.path or ''}"
    for name, value in compiler.environment.items():
        yield f"  {name}", value


def _unused(compiler: Compiler) -> Row:
    where = f" at {compiler.parts[0].path}" if compiler.parts else ""
    return compiler.name, f"{compiler.version}, not used; found by {compiler.found_by}{where}"


def _live(live: Live) -> Iterator[Section]:
    for policy in live.policies:
        rows = [(name, spell(value, "not set")) for name, value in policy.settings.items()]
        yield Section(f"Policy {policy.name}", rows)
    yield Section("Other settings", list((live.settings or {}).items()))
    earlier = [(name, spell(", ".join(values))) for name, values in (live.history or {}).items()]
    yield Section("Settings earlier in the run", earlier)
    yield Section("Code", [(m.name, short(m.sha256), m.path) for m in live.modules or ()])
    yield Section("Kernels", [(k.loader, short(k.code), brief(k.name)) for k in live.kernels or ()])
    choices = [(c.tuner, brief(c.name), c.case, c.shown) for c in live.choices or ()]
    yield Section("Tuning choices", choices, ("tuner", "of", "for", "choice"))
    yield Section(
        "Triton's tools", [(t.name, short(t.sha256), t.path or "") for t in live.tools or ()]
    )
    for artifact in live.artifacts:
        yield Section(f"Loaded {artifact.path}", list(_source(artifact)))
    graphs = [
        (str(number), graph.place, str(len(graph.launches)), short(graph.launches.digest))
        for number, graph in enumerate(live.graphs, 1)
    ]
    yield Section("Guarded graphs", graphs, ("graph", "captured at", "nodes", "digest"))


def _source(source: Source) -> Iterator[Row]:
    if source.compiler:
        target = f"{source.kind} for {source.arch} by {source.compiler}"
        yield "build", " ".join((target, *source.options))
    if not source.artifact:
        is_missing = any(finding.code == "kernel-missing" for finding in source.findings)
        yield "artifact", "none: it is in no cache" if is_missing else "none: it does not compile"
        return
    origin = "compiled" if source.origin == "compiled" else f"from the cache ({source.origin})"
    yield "artifact", f"{short(source.artifact)}, {size(source.size)}, {origin}"
    yield "key", short(source.key) if source.key else "none: it may not be cached"
    if not (manifest := source.manifest):
        return
    headers, absent = count(len(manifest.files), "header"), count(len(manifest.absent), "path")
    yield "manifest", f"{headers} read, {absent} that must stay absent"
    folders: dict[str, list[str]] = {}
    for name in manifest.files:
        root, _, path = name.partition(":")
        folder = "the system's folders" if os.path.isabs(path) else source.roots[int(root)]
        folders.setdefault(folder or os.curdir, []).append(name)
    for folder, names in folders.items():
        if len(names) > _HEADERS_LISTED:
            yield "", f"{count(len(names), 'header')} in {folder}"
        else:
            yield from (("", f"{manifest.files[n]:.12}  {locate(n, source.roots)}") for n in names)
    if source.reproduced is not None:
        yield "rebuild", "the same bytes" if source.reproduced else "not reproduced"
    if source.findings:
        yield "findings", ", ".join(dict.fromkeys(finding.code for finding in source.findings))


def _ledger(ledger: LedgerState) -> Section:
    """A row for each name and device, however many versions and dtypes it was checked in."""
    outcomes: dict[Row, Counter[str]] = {}
    for entry in ledger.entries:
        subject = entry.key.name, entry.key.platform.device, entry.key.platform.driver
        outcomes.setdefault(subject, Counter())[entry.outcome] += 1
    rows = [
        (*subject, ", ".join(f"{n} {outcome}" for outcome, n in counts.items()))
        for subject, counts in outcomes.items()
    ]
    return Section(f"Ledger {ledger.path}", rows, ("name", "device", "driver", "results"))


def _store(store: StoreHealth) -> Iterator[Row]:
    if store.path is None:
        yield "state", "turned off"
        return
    yield "path", store.path
    if store.problem:
        yield "state", f"refused: {store.problem}"
        return
    cap = f" of {size(store.cap)}" if store.cap else ""
    fault = f"not writable: {store.write_problem}" if store.write_problem else "read-only"
    yield "state", f"private, {'writable' if store.writable else fault}"
    yield "size", f"{size(store.bytes)}{cap}, {size(store.free_bytes)} free"
    faults = f"{store.damaged} damaged, {count(store.io_errors, 'I/O error')}"
    yield "so far", f"{count(store.hits, 'hit')}, {count(store.misses, 'miss', 'misses')}, {faults}"


def _remote(remote: RemoteHealth) -> Iterator[Row]:
    if remote.url:
        yield "url", remote.url
    yield "state", _remote_state(remote)
    if remote.url and (remote.listed or not remote.read_problem):
        more = ", and it holds more objects" if remote.more else ""
        yield "listed", count(remote.listed, "entry", "entries") + more
    if remote.listed:
        untrusted, damaged = sum(remote.untrusted.values()), len(remote.damaged)
        unread = remote.listed - remote.trusted - untrusted - damaged
        states = f"{remote.trusted} trusted, {untrusted} untrusted, {damaged} damaged"
        yield "examined", f"{remote.listed - unread}: {states}"


def _remote_state(remote: RemoteHealth) -> str:
    if not remote.used:
        return "turned off"
    if problem := remote.setting_problem or remote.key_problem:
        return f"not used: {problem}"
    if remote.read_problem:
        return f"not readable: {remote.read_problem}"
    if not remote.signer:
        return "readable; this machine has no signing key, so it does not push"
    state = "not created yet" if remote.is_new else "readable"
    if remote.write_problem:
        return f"{state}, not writable: {remote.write_problem}"
    return f"{state}, writable, with the key {remote.signer}"


def groups(comparison: Comparison) -> Section:
    rows = [
        (short(group.identity), str(len(group.members)), some(list(group.members)))
        for group in comparison.groups
    ]
    return Section("Groups", rows, ("identity", "reports", "names"))


def pairs(comparison: Comparison) -> Iterator[tuple[str, str, Sequence[Change]]]:
    """The reports that were compared, by name, with what differs."""
    usual, *others = comparison.groups
    if not others:
        yield usual.members[0], usual.members[1], usual.changes
    for group in others:
        yield usual.members[0], group.members[0], group.changes
