"""Why a request misses: how it differs from the nearest earlier build."""

import difflib
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from identity.cache import lookup
from identity.cache.artifact import Artifact
from identity.cache.keys import CompileKey, Request, working_directory
from identity.cache.store import Store
from identity.headers.manifest import Manifest, Reader, Unreadable, locate
from identity.libraries import Binary
from identity.records import diff, record
from identity.toolchain.job import Compiler


@record("identity.explanation")
class Explanation:
    hit: bool
    nearest: str | None  # the key of the build that it is compared with
    reasons: tuple[str, ...]


def explain(store: Store, request: Request, roots: tuple[str, ...]) -> Explanation:
    """Compiles nothing, and changes no entry."""
    reader = Reader(roots)
    compared: list[tuple[Artifact, tuple[str, ...]]] = []
    for earlier in chain(lookup.indexed(store, request), lookup.indexed(store, request.name)):
        if lookup.confirm(earlier, request, roots):
            return Explanation(True, earlier.key, ())
        if earlier.inputs:
            reasons = tuple(differences(earlier.inputs, request, reader))
            compared.append((earlier, reasons or ("links between its headers changed",)))
    if not compared:
        return Explanation(False, None, (f"no earlier build of {request.name} is in the cache",))
    nearest, reasons = min(compared, key=lambda pair: len(pair[1]))
    return Explanation(False, nearest.key, reasons)


def differences(earlier: CompileKey, request: Request, reader: Reader) -> Iterator[str]:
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
    if before.folders == request.folders:  # otherwise its rooted names mean other folders
        yield from _headers(earlier.manifest, reader)
    if (place := earlier.location) and not place.is_here(tuple(reader.roots)):
        was, now = (place.directory, *place.roots), (working_directory(), *reader.roots)
        moves = (
            f"{a or '.'} -> {b or '.'}"
            for a, b in zip(was, now, strict=False)
            if a not in (None, b)
        )
        yield f"paths reach the output, and they moved: {next(moves, 'other include folders')}"


def _shown(value: object) -> object:
    return "unset" if value is None else value


def _options(before: Sequence[str], after: Sequence[str]) -> Iterator[str]:
    if sorted(before) == sorted(after):
        yield "the order of the options changed"
        return
    removed: list[str] = []
    added: list[str] = []
    for tag, i, j, k, m in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if tag != "equal":
            removed += before[i:j]
            added += after[k:m]
    for old in removed:
        flag, _, value = old.partition("=")
        new = next((new for new in added if re.match(re.escape(flag) + "(=|$)", new)), None)
        if new is None:
            yield f"option {old} removed"
        else:
            added.remove(new)
            now = new.partition("=")[2]
            yield (
                f"option {flag} {value or 'set'} -> {now or 'set'}"
                if new != old
                else f"option {old} moved"
            )
    yield from (f"option {new} added" for new in added)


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
