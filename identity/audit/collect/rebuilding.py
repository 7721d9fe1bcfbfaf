"""Building a source again under other circumstances, to see whether its bytes depend on them."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from identity import cache, settings
from identity.audit.collect import child
from identity.audit.collect.sources import Build
from identity.audit.model import Source
from identity.cache.compiling.arguments import make_job
from identity.cache.compiling.building import unlisted
from identity.cache.compiling.compilation import obtain
from identity.cache.local.store import Store
from identity.errors import IdentityError
from identity.files import FileHashes
from identity.findings import Finding, Severity
from identity.headers.manifest import Reader
from identity.launcher import jobs
from identity.launcher.build_record import VARIABLES
from identity.launcher.command import Command
from identity.records import from_json, replace, to_json
from identity.toolchain import placement, scratch

_ZONE, _DIRECTORY = "time zone", "directory"
_REMEDIES = {
    "time": "Remove __TIME__ and __TIMESTAMP__, or whatever else differs in every process.",
    _ZONE: "Remove __DATE__ and __TIME__.",
    _DIRECTORY: "Paths reach the output, as with -lineinfo, -G, assert and LTO-IR. "
    "Set IDENTITY_BASE_DIR to the checkout, or always build in one place.",
}


def rebuild(build: Build, source: Source) -> Source:
    """`source`, with the outcome. One build varies everything; more follow if it differs."""
    if source.artifact is None:
        return source
    if settings.flag("IDENTITY_NO_COMPILER"):
        message = "it cannot be built again, because IDENTITY_NO_COMPILER is set"
        remedy = "Run --rebuild where there is a compiler, without that setting."
        refusal = Finding("rebuild-failed", message, source.path, None, Severity.ERROR, remedy)
        return replace(source, findings=(*source.findings, refusal))
    try:
        findings = tuple(_investigate({**build, "arch": source.arch, "kind": source.kind}, source))
    except (IdentityError, OSError) as error:
        remedy = "Check that the sources and the compiler stay in place during the audit."
        findings = (
            Finding("rebuild-failed", str(error), source.path, None, Severity.ERROR, remedy),
        )
    return replace(source, reproduced=not findings, findings=source.findings + findings)


def _investigate(build: Build, source: Source) -> Iterator[Finding]:
    def depends_on(variation: str) -> Finding:
        message = f"the {source.kind} for {source.arch} changes with the {variation}"
        remedy = _REMEDIES[variation]
        return Finding("not-reproducible", message, source.path, None, Severity.ERROR, remedy)

    if build["compiler"] == "nvrtc" and source.key:
        for finding in _call(_overlooked, build, os.environ):
            yield replace(from_json(Finding, finding), severity=Severity.ERROR)
    _let_the_clock_tick()
    varied = _build(build, (_ZONE, _DIRECTORY))
    if varied == source.artifact:
        return
    plain = _build(build, ())
    if plain != source.artifact:
        _let_the_clock_tick()
        if _build(build, ()) != plain:
            yield depends_on("time")  # Time passes in every build, so it hides any other cause.
            return
        yield Finding(
            "artifact-mismatch",
            f"two fresh builds for {source.arch} agree on {plain:.12}, but the artifact "
            f"({source.origin}) is {source.artifact:.12}",
            source.path,
            severity=Severity.ERROR,
            remedy="Run `identity cache clear`. Unless a file was touched, please report this.",
        )
    if varied != plain:
        causes = [one for one in (_ZONE, _DIRECTORY) if _build(build, (one,)) != plain]
        yield from map(depends_on, causes or ["time"])


def _let_the_clock_tick() -> None:
    # __TIME__ counts seconds, on a clock that may lag by a tick.
    time.sleep(1.02 - time.time() % 1)


def _build(build: Build, variations: Collection[str]) -> str:
    environment = {**os.environ, "CUDA_CACHE_DISABLE": "1", "CCACHE_DISABLE": "1"}
    if "variables" in build:  # It is a step of a recorded build.
        environment = {name: environment[name] for name in environment.keys() - {*VARIABLES}}
        environment |= build["variables"]
    if _ZONE in variations:  # The zone is more than a day away, so that the date differs too.
        environment["TZ"] = "FAR+24:30" if time.localtime().tm_gmtoff > 0 else "FAR-24:30"
    if _DIRECTORY not in variations:
        return str(_call(_compile, build, environment, build.get("directory")))
    with scratch.folder() as folder:
        directory = _mirror(Path(build.get("directory") or Path.cwd()), folder / "moved")
        (folder / "root").symlink_to("/")
        top = folder / "root"
        if base := placement.base_folder(environment):  # The base folder moves with the checkout.
            top = folder / "moved"
            environment["IDENTITY_BASE_DIR"] = f"{top}{base}"

        # A recorded build moves only its base folder. PyTorch's headers, say, are where they were.
        only = base if "nvcc" in build else None

        def move(path: str | Path) -> str:
            stays = not os.path.isabs(path) or (only and not placement.below(only, str(path)))
            return str(path) if stays else f"{top}{path}"

        moved = build | {name: move(build[name]) for name in ("source", "output") if name in build}
        moved["include_dirs"] = list(map(move, build["include_dirs"]))
        if only:
            moved["options"] = placement.with_paths(tuple(build["options"]), move)
        return str(_call(_compile, moved, environment, directory))


def _call(
    function: Callable[[Build], object],
    build: Build,
    environment: Mapping[str, str],
    directory: str | None = None,
) -> Any:
    folders = list(map(os.fspath, build["include_dirs"]))
    keywords = {**build, "source": os.fspath(build["source"]), "include_dirs": folders}
    timeout = settings.seconds("IDENTITY_REBUILD_TIMEOUT", 1800)
    return child.call(
        function, keywords, environment=environment, directory=directory, timeout=timeout
    )


def _mirror(directory: Path, top: Path) -> str:
    """A new working directory, from which every relative path leads where it did, ".." included."""
    moved = top / directory.relative_to("/")
    moved.mkdir(parents=True)
    for real in (directory, *directory.parents):
        with contextlib.suppress(PermissionError):  # A folder such as /home may not be listable.
            for name in os.listdir(real):
                with contextlib.suppress(FileExistsError):
                    (top / real.relative_to("/") / name).symlink_to(real / name)
    return str(moved)


def _compile(keywords: Build) -> str:
    if "nvcc" in keywords:
        fields = (keywords.get(name) for name in Command._fields)
        command, store = Command._make(fields), Store(None)
        with jobs.prepared(command, store, os.environ) as (tools, job, _):
            return obtain(store, tools, job, {}, strict=False).digest
    return cache.compile(Path(keywords.pop("source")), **keywords, cache=False, strict=False).digest


def _overlooked(keywords: Build) -> list[Any]:
    """Findings for the headers that NVRTC says it reads, and that the analyser does not find."""
    from identity.toolchain.nvrtc import open_toolchain, tracing

    tools, source = open_toolchain(FileHashes()), Path(keywords.pop("source"))
    del keywords["compiler"]
    job = placement.place(make_job(tools, source, None, headers=None, **keywords))
    reader = Reader(job.roots, job.directory)
    analysis = tools.analyse(job, reader)
    read = None if analysis.findings else tracing.headers_read(tools.library, job)
    return [to_json(finding) for finding in unlisted(read or frozenset(), reader, analysis)]
