"""Why a request misses: how it differs from the nearest earlier build."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from identity.cache.keys import CompileKey, Request
from identity.cache.local import lookup
from identity.cache.local.store import Store
from identity.headers.manifest import Manifest, Reader, Unreadable, locate
from identity.libraries import Binary
from identity.records import diff, digest
from identity.text import abridged
from identity.toolchain.job import Compiler, Job
from identity.toolchain.options import PASSING

_REASONS_SHOWN = 10  # A new toolkit changes hundreds of headers.


class Miss(NamedTuple):
    nearest: str | None  # the key of the build that it is compared with
    reasons: Sequence[str]


def of_store(store: Store, request: Request, job: Job) -> Miss:
    earlier = chain(lookup.indexed(store, request), lookup.indexed(store, request.name))
    found = from_nearest((each.inputs for each in earlier if each.inputs), request, job)
    return found or Miss(None, [f"no earlier build of {request.name} is in the cache"])


def from_nearest(builds: Iterable[CompileKey], request: Request, job: Job) -> Miss | None:
    reader = Reader(job.roots, job.directory)

    def distance(earlier: CompileKey) -> tuple[bool, bool, int]:
        # Another compiler or another source is only one reason, but makes the build a poor
        # comparison.
        before = earlier.request
        far = before.compiler.name != request.compiler.name, before.source != request.source
        return *far, len([*differences(earlier, request, job, reader)])

    nearest = min(builds, key=distance, default=None)
    return Miss(digest(nearest), summary(nearest, request, job)) if nearest else None


def summary(earlier: CompileKey, request: Request, job: Job) -> list[str]:
    reader = Reader(job.roots, job.directory)
    if reasons := [*differences(earlier, request, job, reader)]:
        return abridged(reasons, _REASONS_SHOWN)
    if reader.confirms(earlier.manifest):
        return ["nothing changed, but the store's index no longer leads to it"]
    return ["links between its headers changed"]


def differences(earlier: CompileKey, request: Request, job: Job, reader: Reader) -> Iterator[str]:
    before = earlier.request
    for change in diff(before, request):
        match change.path:
            case ["source"]:
                yield f"{request.name} changed"
            case ["options"]:
                yield from _options(before.options, request.options)
            case ["headers", name]:
                what = "changed" if change.before and change.after else "added or removed"
                yield f"{name} (in memory) {what}"
            case ["compiler", *_]:
                pass
            case path:
                title = " ".join(path).replace("folders", "number of include folders")
                yield f"{title} {_shown(change.before)} -> {_shown(change.after)}"
    yield from _compiler(before.compiler, request.compiler)
    # With other folders or another compiler, the earlier manifest's names would mean other files.
    if (before.folders, before.compiler.name) == (request.folders, request.compiler.name):
        yield from _headers(earlier.manifest, reader)
    if earlier.location and (moves := earlier.location.moves(job)):
        was, now = moves[0]
        yield f"paths reach the output, and they moved: {was or '.'} -> {now or '.'}"


def _shown(value: object) -> object:
    return "unset" if value is None else value


def _options(before: Sequence[str], after: Sequence[str]) -> Iterator[str]:
    old, new = Counter(_joined(before)), Counter(_joined(after))
    if old == new:
        yield "the order or spelling of the options changed"
    added = list((new - old).elements())
    for option in (old - new).elements():
        flag, value = _split(option)
        if successor := next((other for other in added if _split(other)[0] == flag), None):
            added.remove(successor)
            yield f"option {flag} {value or 'set'} -> {_split(successor)[1] or 'set'}"
        else:
            yield f"option {option} removed"
    yield from (f"option {option} added" for option in added)


def _joined(options: Sequence[str]) -> list[str]:
    """Each option as one text, with its value."""
    joined: list[str] = []
    for option in options:
        if joined and joined[-1] in ("-D", "-U"):
            joined[-1] += option
        elif joined and (PASSING.fullmatch(joined[-1]) or not option.startswith("-")):
            joined[-1] += f"={option}"
        else:
            joined.append(option)
    return joined


def _split(option: str) -> tuple[str, str]:
    flag, _, value = re.sub(r"^-O(?=\d)", "-O=", option).partition("=")
    return flag, value


def _compiler(before: Compiler, after: Compiler) -> Iterator[str]:
    if before.name != after.name:
        yield f"compiler {before.name} -> {after.name}"
        return
    earlier = {part.name: part for part in before.parts}
    for part in after.parts:
        old = earlier.get(part.name, Binary(part.name, None))
        if old.sha256 != part.sha256:
            if old.version and part.version and old.version != part.version:
                yield f"{part.name} {old.version} -> {part.version}"
            else:
                yield f"{part.name} {old.sha256 or 'unknown':.12} -> {part.sha256 or 'unknown':.12}"
    for change in diff(before.environment, after.environment):
        yield f"{change.path[0]} {_shown(change.before)} -> {_shown(change.after)}"


def _headers(manifest: Manifest, reader: Reader) -> Iterator[str]:
    for name in (*manifest.files, *manifest.absent):
        path, before = locate(name, reader.roots), manifest.files.get(name)
        try:
            seen = reader.read(name)
        except Unreadable as error:
            yield str(error)
            continue
        if (seen and seen.sha256) != before:
            yield f"{path} {'appeared' if not before else 'changed' if seen else 'is gone'}"
