"""The compile key: everything that the bytes of an artifact depend on."""

import hashlib
from collections.abc import Mapping

from identity import headers
from identity.artifacts import Kind
from identity.errors import InputError
from identity.headers.manifest import Manifest
from identity.records import added, digest, record
from identity.records.framing import frame_value
from identity.toolchain.job import Compiler, Job
from identity.toolchain.placement import place


@record("identity.compile-request")
class Request:
    """The part of a key that is known without looking at any header."""

    source: str  # SHA-256
    name: str
    options: tuple[str, ...]
    arch: str
    kind: Kind
    names: tuple[str, ...]
    headers: Mapping[str, str]  # those in memory: name -> SHA-256
    folders: int  # how many are searched; the manifest says what is in them
    compiler: Compiler
    analyser: int
    revisions: Mapping[str, str]
    is_command: bool = added(default=False)

    @classmethod
    def of(cls, job: Job, compiler: Compiler, revisions: Mapping[str, str]) -> "Request":
        return cls(
            source=hashlib.sha256(job.source).hexdigest(),
            name=job.name,
            options=job.options,
            arch=job.arch,
            kind=job.kind,
            names=job.names,
            headers={name: hashlib.sha256(text).hexdigest() for name, text in job.headers.items()},
            folders=len(job.roots),
            compiler=compiler,
            analyser=headers.REVISION,
            revisions=revisions,
            is_command=job.is_command,
        )

    def seed(self) -> int:
        """For --frandom-seed: the same for the same text, and different for two linked units."""
        return int(digest(_Text(self.source, self.name, self.options, self.headers))[:7], 16)


@record("identity.compile-seed")
class _Text:
    source: str
    name: str
    options: tuple[str, ...]
    headers: Mapping[str, str]


# No path holds a NUL. None would keep an earlier release that shares the store from reading it.
ANYWHERE = "\0"


@record("identity.location")
class Location:
    """The paths that reach the output, as the compiler was given them. The others are ANYWHERE."""

    roots: tuple[str, ...]
    directory: str | None  # the working directory, if that reaches the output
    place: str | None = added(default=None)  # the job's, if the object's symbols are named after it

    def moves(self, job: Job) -> list[tuple[str, str]]:
        """Each of these paths that a compile of `job` would spell otherwise, with that spelling."""
        now = place(job)
        # Without a compiler, a job lacks the last roots, which are the toolkit's.
        olds, news = (self.place, self.directory, *self.roots), (job.place, now.pwd, *now.roots)
        pairs = zip(olds, news, strict=False)
        return [(old, new) for old, new in pairs if old not in (None, ANYWHERE, new)]


@record("identity.compile-key")
class CompileKey:
    request: Request
    manifest: Manifest
    location: Location | None

    def is_in_place(self, job: Job) -> bool:
        """Whether the paths that reach the output are those that `job` has."""
        return not (self.location and self.location.moves(job))


def any_release(name: str) -> Compiler:
    return Compiler(name, (), {}, "(not installed)", "IDENTITY_NO_COMPILER")


def spell(revisions: Mapping[str, object] | None) -> dict[str, str]:
    """A caller's revisions as text that tells 1 from "1" and from True, and survives storage."""
    if revisions is None:
        return {}
    if not isinstance(revisions, Mapping) or not all(isinstance(name, str) for name in revisions):
        raise InputError(f"revisions should be {{name: value}}, not {revisions!r:.60}")
    return {
        name: repr(value)
        if type(value) in (str, int, float, bool, type(None))
        else f"#{hashlib.sha256(frame_value(value)).hexdigest()}"
        for name, value in revisions.items()
    }
