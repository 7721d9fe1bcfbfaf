"""What differs in the code that two processes ran, and in what happened while they ran."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from identity.audit.comparison.changes import Change, spell
from identity.audit.model import Kernel, Library, Live, Module, StaleReplays
from identity.graph.launches import brief
from identity.records import replace
from identity.text import count, some

_NO_CODE = "The kernel's cubin could not be read, or is not one that this release understands."
_NO_TEXT = "The file could not be read, or was edited before it was seen."


def changes(a: Live, b: Live) -> Iterator[Change]:
    yield from _history(a.history or {}, b.history or {})
    yield from _modules(a.modules or (), b.modules or ())
    yield from _kernels(a.kernels or (), b.kernels or ())
    yield from _stale(a.stale or (), b.stale or ())


def rebuilt(
    before: Sequence[Library], after: Sequence[Library]
) -> tuple[tuple[Library, ...], list[Change]]:
    """`after`, in which a library that loads the same code as an earlier one has its identity."""
    earlier = {library.code: library for library in before if library.code}
    libraries, found = [], []
    for library in after:
        same = earlier.get(library.code or "", library)
        if same.sha256 != library.sha256:
            subject = f"{library.name}, built again into the same code"
            found.append(
                Change("library", subject, spell(same.sha256), spell(library.sha256), False)
            )
        libraries.append(replace(library, name=same.name, sha256=same.sha256))
    libraries.sort(key=lambda library: (library.name, library.code or library.sha256 or ""))
    return tuple(libraries) if earlier else tuple(after), found


def _history(a: Mapping[str, Sequence[str]], b: Mapping[str, Sequence[str]]) -> Iterator[Change]:
    for name in sorted({*a, *b}):
        if (before := a.get(name, ())) != (after := b.get(name, ())):
            sides = (some([spell(v) for v in side]) or "no other value" for side in (before, after))
            yield Change("setting", f"{name}, earlier in the run", next(sides), next(sides))


def _modules(a: Sequence[Module], b: Sequence[Module]) -> Iterator[Change]:
    files = {module.name: os.path.basename(module.path) for module in (*a, *b)}
    before, after = (_by_name((m.name, m.sha256) for m in side) for side in (a, b))
    for name, file in sorted(files.items()):
        subject = f"{file} (the script)" if name == "__main__" else f"{name} ({file})"
        yield from _contents("code", subject, before[name], after[name], _NO_TEXT)


def _kernels(a: Sequence[Kernel], b: Sequence[Kernel]) -> Iterator[Change]:
    """A run with a warm cache loads the winner of an autotuning, and not the other candidates."""
    sides = [[(f"{k.name} ({k.loader})", k) for k in side] for side in (a, b)]
    before, after = (_by_name((name, k.code) for name, k in side) for side in sides)
    tuned = {(name, k.code) for side in sides for name, k in side if k.tuned}
    for name in sorted({*before, *after}):
        fewer, more = sorted((before[name], after[name]), key=len)
        were_timed = all((name, code) in tuned for code in more - fewer)
        if fewer and fewer < more and were_timed and None not in more:
            loaded = (count(len(side[name]), "candidate") for side in (before, after))
            yield Change("kernel", f"{brief(name)}, as tuned", next(loaded), next(loaded), False)
        else:
            yield from _contents("kernel", brief(name), before[name], after[name], _NO_CODE)


def _stale(a: Sequence[StaleReplays], b: Sequence[StaleReplays]) -> Iterator[Change]:
    """A stale graph reads what happens to be there, so two of them are not the same either."""

    def total(side: Sequence[StaleReplays], cause: str) -> str:
        replays = sum(stale.count for stale in side if stale.cause == cause)
        return count(replays, "stale replay") if replays else "none"

    for cause, place in {stale.cause: stale.place for stale in (*a, *b)}.items():
        subject = f"of the graph from {os.path.basename(place)}, after {cause}"
        yield Change("replay", subject, total(a, cause), total(b, cause))


def _by_name(pairs: Iterable[tuple[str, str | None]]) -> defaultdict[str, set[str | None]]:
    found = defaultdict[str, set[str | None]](set)
    for name, content in pairs:
        found[name].add(content)
    return found


def _contents(
    area: str, subject: str, before: set[str | None], after: set[str | None], remedy: str
) -> Iterator[Change]:
    def shown(side: set[str | None], other: set[str | None]) -> str:
        own = sorted(spell(content, "unknown") for content in side - (other - {None}))
        return some(own, 3) or ("no other" if side else "absent")

    is_unknown = bool(before and after) and None in before | after
    if is_unknown or before != after:
        sides = shown(before, after), shown(after, before)
        yield Change(area, subject, *sides, True, is_unknown, remedy if is_unknown else "")
