"""Building a source again under other circumstances, to see whether its bytes depend on them."""

import contextlib
import os
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from identity import cache, settings
from identity.audit.collect import child
from identity.audit.collect.sources import Build
from identity.audit.model import Source
from identity.errors import IdentityError
from identity.files import FileHashes
from identity.findings import Finding, Severity
from identity.records import replace
from identity.toolchain import nvcc

_ZONE, _DIRECTORY = "time zone", "directory"
_REMEDIES = {
    "time": "Remove __TIME__ and __TIMESTAMP__, or whatever else differs in every process.",
    _ZONE: "Remove __DATE__ and __TIME__.",
    _DIRECTORY: "Paths reach the output, as with -lineinfo, -G, assert and LTO-IR. "
    "Do without those, or always build in one place.",
}


def rebuild(build: Build, source: Source) -> Source:
    """`source`, with the outcome. One build varies everything; more follow if it differs."""
    if source.artifact is None:
        return source
    try:
        findings = tuple(_investigate({**build, "arch": source.arch, "kind": source.kind}, source))
    except IdentityError as error:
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
    zone = None
    if _ZONE in variations:  # The zone is more than a day away, so that the date differs too.
        zone = environment["TZ"] = "FAR+24:30" if time.localtime().tm_gmtoff > 0 else "FAR-24:30"
    paths = [os.fspath(path) for path in (build["source"], *build["include_dirs"])]
    with tempfile.TemporaryDirectory(prefix="identity-rebuild-") as scratch:
        directory = None
        if _DIRECTORY in variations:
            directory = _mirror(Path.cwd(), Path(scratch, "moved"))
            Path(scratch, "root").symlink_to("/")
            paths = [f"{scratch}/root{path}" if os.path.isabs(path) else path for path in paths]
        keywords = {**build, "source": paths[0], "include_dirs": paths[1:]}
        timeout = settings.seconds("IDENTITY_REBUILD_TIMEOUT", 1800)
        return str(
            child.call(
                _compile,
                keywords,
                zone,
                environment=environment,
                directory=directory,
                timeout=timeout,
            )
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


def _compile(keywords: Build, zone: str | None) -> str:
    # nvcc gets only the variables that its toolchain passes on, so TZ is added there.
    if zone and keywords["compiler"] == "nvcc":
        nvcc.open_toolchain(FileHashes()).environment["TZ"] = zone
    return cache.compile(Path(keywords.pop("source")), **keywords, cache=False, strict=False).digest
