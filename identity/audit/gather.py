"""Making a report."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import TYPE_CHECKING

from identity import policies
from identity.audit import jobs
from identity.audit.collect import environment, hardware, inside, packages, process, remote, sources
from identity.audit.model import Graph, Report, Runtime, Source
from identity.audit.observation import Observer, finish
from identity.cache.local import store as stores
from identity.errors import ToolchainError
from identity.findings import Finding
from identity.toolchain import releases
from identity.toolchain.job import Compiler

if TYPE_CHECKING:
    from identity.launcher.build_record import Step


def report(pid: int | None = None) -> Report:
    """The report of this process, or of another: from inside, if that is under `identity run`.

    It loads no compiler, imports no framework and does not initialise CUDA.
    """
    return from_inside() if pid is None else of_process(pid, environment.site_patterns())


def of_process(pid: int, patterns: tuple[str, ...]) -> Report:
    if from_job := jobs.of_process(pid):
        return from_job
    subject = process.other(pid, patterns)
    runtime, findings = Observer().observe(subject, hardware.seen_by(subject))
    return finish(Report(runtime, pid=pid), findings, with_store=False)


def from_inside(graphs: Iterable[Graph] | None = None) -> Report:
    """The report of this process. `graphs`, if given, replaces those that are alive."""
    runtime, findings = _of_this_process(graphs)
    draft = Report(runtime, sources.distinct(inside.compilers()), pid=os.getpid())
    return finish(draft, findings, with_store=True)


def runtime() -> Runtime:
    """What can change results in this process: the core of `report()`."""
    return _of_this_process(None)[0]


def _of_this_process(graphs: Iterable[Graph] | None) -> tuple[Runtime, list[Finding]]:
    patterns = environment.site_patterns()
    # This comes first, because reading a policy may load libraries.
    live = inside.live(policies.live(), graphs, patterns)
    subject = process.this(patterns)
    return Observer().observe(subject, hardware.seen_by(subject), live, packages.imported())


def of_machine(
    builds: Sequence[sources.Build] = (),
    compiler: str = "nvrtc",
    then: Callable[[sources.Build, Source], Source] = lambda _, source: source,
    patterns: tuple[str, ...] = (),
) -> Report:
    """What a compile would use here, and what it makes of each build, passed through `then`."""
    hashes, findings = stores.for_compiling().hashes, list[Finding]()
    wanted = sorted({build["compiler"] for build in builds} or {compiler})
    # One waits for the driver and the other for programs, so they run side by side.
    with futures.ThreadPoolExecutor(1) as pool:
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
    runtime, observed = Observer().observe(process.this(patterns), gpus)

    # With IDENTITY_NO_COMPILER there is no compiler here, so only the imported artifacts name one.
    compilers: list[Compiler | None] = [t.compiler for t in tools.values() if t.compiler.parts]

    def audit(build: sources.Build) -> Source:
        chosen = tools[build["compiler"]]
        if not gpus.devices:
            build, note = sources.with_target(build, chosen)
            findings.extend(filter(None, [note]))
        source, made_by = sources.audit(build, hashes)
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
        remote=remote.health(),
    )
    return finish(draft, [*observed, *findings, *of_others], with_store=True)


def of_build(
    steps: "Sequence[Step]",
    then: Callable[[sources.Build, Source], Source],
    patterns: tuple[str, ...],
) -> Report:
    """What a build has made. `then` gets only what we compiled, as nothing else can be rebuilt."""
    from identity.audit.collect import builds

    def audit(step: "Step") -> Source:
        source = builds.describe(step)
        return then(builds.as_build(step), source) if step.inputs else source

    gpus = hardware.here()  # This loads the driver, which is then among the libraries.
    runtime, findings = Observer().observe(process.this(patterns), gpus)
    compilers = sources.distinct(step.inputs.request.compiler for step in steps if step.inputs)
    draft = Report(runtime, compilers, sources.in_parallel(audit, steps), remote=remote.health())
    return finish(draft, findings, with_store=True)
