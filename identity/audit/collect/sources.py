"""Auditing sources: which compilers there are, and what they make of each source."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from os import sched_getaffinity
from typing import Any, TypeVar

from identity import cache, toolchain
from identity.artifacts import Kind
from identity.audit.model import Source
from identity.cache.compiling.arguments import choose, make_job
from identity.cache.keys import CompileKey
from identity.errors import CacheMissError, CompileError, IdentityWarning, ToolchainError
from identity.files import FileHashes
from identity.findings import Finding, Severity
from identity.records import digest, replace
from identity.toolchain.job import Compiler, Toolchain
from identity.toolchain.options import has, take
from identity.toolchain.releases import header_mismatches, mismatches

Build = dict[str, Any]  # the keywords of `identity.compile`, with a Path for a source

T = TypeVar("T")

_USUAL_CAPABILITY = 90


def others(used: Iterable[str], hashes: FileHashes) -> tuple[tuple[Compiler, ...], list[Finding]]:
    """The compilers that are present but not asked for, and what is wrong with their installs."""
    compilers, findings = [], list[Finding]()
    for name in toolchain.NAMES:
        if name not in used:
            with contextlib.suppress(ToolchainError):
                tools = toolchain.select(name, hashes)
                compilers.append(tools.compiler)
                findings += mismatches(tools)
    return tuple(compilers), findings


def toolchain_for(name: str, hashes: FileHashes) -> Toolchain:
    """What `compile` would use."""
    return choose(name, hashes, None, Kind.CUBIN, ())[0]


def with_target(build: Build, tools: Toolchain) -> tuple[Build, Finding | None]:
    """For a machine with no GPU: the build with a target, and a note if we picked it."""
    if build["arch"] or take(tuple(build["options"]), "-arch", "--gpu-architecture")[0]:
        return build, None
    if build["kind"] == Kind.OBJECT and has(build["options"], "gencode", "generate-code"):
        return build, None
    known = tools.architectures()
    arch = f"sm_{_USUAL_CAPABILITY if _USUAL_CAPABILITY in known else min(known)}"
    message = f"there is no GPU to take the target from, so {tools.compiler.name} built for {arch}"
    note = Finding("target-assumed", message, None, None, Severity.INFO, "Choose one with --arch.")
    return {**build, "arch": arch}, note


def in_parallel(work: Callable[[T], Source], builds: Sequence[T]) -> tuple[Source, ...]:
    # The warnings are silenced, because the report has the same findings.
    with warnings.catch_warnings(action="ignore", category=IdentityWarning):
        pool = futures.ThreadPoolExecutor(len(sched_getaffinity(0)))
        try:
            return in_order(pool.map(work, builds))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a compile.


def audit(build: Build, hashes: FileHashes) -> tuple[Source, Compiler | None]:
    """The source, and the compiler that made its artifact, which may be another machine's."""
    path = build["source"]
    try:
        artifact = cache.compile(**build, strict=False)
    except CompileError as error:
        # The causes are findings of their own here, so the message is the one without them.
        remedy = "Mend the install, or else the source." if error.findings else "Mend the source."
        failure = Finding("compile-failed", error.args[0], str(path), None, Severity.ERROR, remedy)
        return _without_artifact(build, hashes, failure, *error.findings), None
    except CacheMissError as error:
        remedy = (
            "Push it with `identity cache warm`, or import a bundle that has it. "
            "`identity cache explain` may say more."
        )
        source = _without_artifact(build, hashes)
        message = f"for {source.arch}, {error}"
        missing = Finding("kernel-missing", message, str(path), None, Severity.ERROR, remedy)
        return replace(source, findings=(missing,)), None
    return describe(artifact, str(path)), artifact.compiler


def _without_artifact(build: Build, hashes: FileHashes, *findings: Finding) -> Source:
    compiler, path, arch, kind = (build[name] for name in ("compiler", "source", "arch", "kind"))
    tools, options = choose(compiler, hashes, arch, kind, build["options"])
    job = make_job(tools, path, None, arch, kind, build["include_dirs"], options, None, ())
    asked = (compiler, tuple(build["options"]), tuple(build["names"]))
    return Source(job.name, job.arch, job.kind, *asked, path=str(path), findings=findings)


def describe(artifact: cache.Artifact, path: str) -> Source:
    source = Source(
        name=artifact.name,
        arch=artifact.arch or "",
        kind=artifact.kind,
        key=artifact.key,
        artifact=artifact.digest,
        size=artifact.size,
        origin=artifact.origin.value,
        path=path,
        roots=artifact.roots,
        findings=artifact.findings,
    )
    return with_inputs(source, artifact.inputs)


def with_inputs(source: Source, inputs: CompileKey | None) -> Source:
    findings = tuple(_with_remedy(finding, source.path) for finding in source.findings)
    if inputs is None:
        return replace(source, findings=findings)
    request, manifest = inputs.request, inputs.manifest
    used = sorted({int(name.partition(":")[0]) for name in manifest.files})
    mixed = header_mismatches(request.compiler, [source.roots[root] for root in used])
    return replace(
        source,
        compiler=request.compiler.name,
        options=request.options,
        names=request.names,
        sha256=request.source,
        manifest=manifest,
        findings=(*findings, *mixed),
    )


def in_order(sources: Iterable[Source]) -> tuple[Source, ...]:
    """Each once, in an order that depends neither on paths nor on who came first."""
    found = {(s.name, s.arch, s.kind, s.options, s.names, digest(s), s.path): s for s in sources}
    return tuple(found[place] for place in sorted(found))


def distinct(compilers: Iterable[Compiler | None]) -> tuple[Compiler, ...]:
    found = {(compiler.name, digest(compiler)): compiler for compiler in compilers if compiler}
    return tuple(found[place] for place in sorted(found))


def _with_remedy(finding: Finding, path: str) -> Finding:
    remedy = finding.remedy or "It is compiled every time; remove the cause to have it cached."
    return replace(finding, file=finding.file or path, remedy=remedy)
