"""Auditing sources: which compilers there are, and what they make of each source."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import sched_getaffinity
from typing import Any

from identity import cache, settings, toolchain
from identity.artifacts import Kind
from identity.audit.collect.packages import release
from identity.audit.model import Source
from identity.errors import CompileError, IdentityWarning, ToolchainError
from identity.files import FileHashes
from identity.findings import Finding, Severity
from identity.records import digest, replace
from identity.toolchain import discovery, target
from identity.toolchain.job import Compiler, Toolchain
from identity.toolchain.options import take

Build = dict[str, Any]  # the keywords of `identity.compile`, with a Path for a source

_USUAL_CAPABILITY = 90


def others(used: Iterable[str], hashes: FileHashes) -> Iterator[Compiler]:
    """The compilers that are present but not asked for."""
    for name in toolchain.NAMES:
        if name not in used:
            with contextlib.suppress(ToolchainError):
                yield toolchain.select(name, hashes).compiler


def toolchain_for(name: str, hashes: FileHashes) -> Toolchain:
    """What `compile` would use."""
    if settings.flag("IDENTITY_NO_COMPILER"):
        from identity.cache.compiling.no_compiler import NoCompiler

        return NoCompiler(name, None)
    return toolchain.select(name, hashes)


def with_target(build: Build, tools: Toolchain) -> tuple[Build, Finding | None]:
    """For a machine with no GPU: the build with a target, and a note if we picked it."""
    if build["arch"] or take(tuple(build["options"]), "-arch", "--gpu-architecture")[0]:
        return build, None
    known = tools.architectures()
    arch = f"sm_{_USUAL_CAPABILITY if _USUAL_CAPABILITY in known else min(known)}"
    message = f"there is no GPU to take the target from, so {tools.compiler.name} built for {arch}"
    note = Finding("target-assumed", message, None, None, Severity.INFO, "Choose one with --arch.")
    return {**build, "arch": arch}, note


def in_parallel(work: Callable[[Build], Source], builds: Sequence[Build]) -> tuple[Source, ...]:
    # The warnings are silenced, because the report has the same findings.
    with warnings.catch_warnings(action="ignore", category=IdentityWarning):
        pool = ThreadPoolExecutor(len(sched_getaffinity(0)))
        try:
            return in_order(pool.map(work, builds))
        finally:
            pool.shutdown(cancel_futures=True)


def audit(build: Build, tools: Toolchain) -> tuple[Source, Compiler | None]:
    """The source, and the compiler that made its artifact, which may be another machine's."""
    path = build["source"]
    try:
        artifact = cache.compile(**build, strict=False)
    except CompileError as error:
        failure = Finding(
            "compile-failed", str(error), str(path), None, Severity.ERROR, "Mend the source."
        )
        named = take(tuple(build["options"]), "-arch", "--gpu-architecture")[0]
        arch, kind = target.resolve(
            tools, named[0] if named else build["arch"], Kind(build["kind"])
        )
        asked = (build["compiler"], tuple(build["options"]), tuple(build["names"]))
        return Source(path.name, arch, kind, *asked, path=str(path), findings=(failure,)), None

    return describe(artifact, str(path)), artifact.compiler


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
        findings=tuple(_with_remedy(finding, path) for finding in artifact.findings),
    )
    if artifact.inputs is None:
        return source
    request, manifest = artifact.inputs.request, artifact.inputs.manifest
    used = sorted({int(name.partition(":")[0]) for name in manifest.files})
    mismatches = header_mismatches(request.compiler, [artifact.roots[root] for root in used])
    return replace(
        source,
        compiler=request.compiler.name,
        options=request.options,
        names=request.names,
        sha256=request.source,
        manifest=manifest,
        findings=(*source.findings, *mismatches),
    )


def in_order(sources: Iterable[Source]) -> tuple[Source, ...]:
    """Each once, in an order that depends neither on paths nor on who came first."""
    found = {(s.name, s.arch, s.kind, s.options, s.names, digest(s), s.path): s for s in sources}
    return tuple(found[place] for place in sorted(found))


def distinct(compilers: Iterable[Compiler | None]) -> tuple[Compiler, ...]:
    found = {(compiler.name, digest(compiler)): compiler for compiler in compilers if compiler}
    return tuple(found[place] for place in sorted(found))


def header_mismatches(compiler: Compiler, folders: Iterable[str]) -> Iterator[Finding]:
    for folder in folders:
        headers = discovery.header_release(folder)
        if headers and headers != release(compiler.version):
            yield Finding(
                "headers-mismatch",
                "{} {} is used with the headers of CUDA {}.{}".format(
                    compiler.name, compiler.version, *headers
                ),
                folder,
                remedy="Install the compiler and the headers of one release.",
            )


def _with_remedy(finding: Finding, path: str) -> Finding:
    remedy = finding.remedy or "It is compiled every time; remove the cause to have it cached."
    return replace(finding, file=finding.file or path, remedy=remedy)
