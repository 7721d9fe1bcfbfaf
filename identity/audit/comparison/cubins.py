"""What differs between two cubins: which sections, which kernels, and whether only debug data."""

import re
from collections.abc import Sequence

from identity.audit.comparison.changes import Change
from identity.cuda.cubins import TARGET, Section, read
from identity.records import record
from identity.text import count, some

_OF_KERNEL = re.compile(r".*?\.(?:text|nv\.info|nv\.shared|nv\.local|nv\.constant\d+)\.(.+)")


@record("identity.cubin-comparison")
class CubinComparison:
    same: bool
    verdict: str
    only_debug: bool
    kernels: tuple[str, ...]  # the functions that differ, by symbol
    changes: tuple[Change, ...]


def compare(before: bytes, after: bytes, names: Sequence[object]) -> CubinComparison:
    """Raises InputError if one is not a whole cubin."""
    a, b = ({s.name: s for s in read(*side)} for side in zip((before, after), names, strict=True))
    if before == after:
        return CubinComparison(True, "The same, byte for byte.", False, (), ())
    differing = [s for name, s in {**a, **b}.items() if a.get(name) != b.get(name)]
    changes = [
        Change("section", s.name, *_shown(a.get(s.name), b.get(s.name)), matters=s.matters)
        for s in differing
    ]
    serious = [change.subject for change in changes if change.matters]
    owners = (match[1] for name in serious if (match := _OF_KERNEL.fullmatch(name)))
    kernels = sorted({name for name in owners if f".text.{name}" in a or f".text.{name}" in b})
    only_debug = not serious and any(section.is_debug for section in differing)
    if a[TARGET].size != b[TARGET].size:
        verdict = f"They are for different targets, {_size(a[TARGET])} and {_size(b[TARGET])}."
    elif kernels:
        verdict = f"{count(len(kernels), 'kernel differs', 'kernels differ')}: {some(kernels)}."
    elif serious:
        verdict = f"No kernel's code differs, but data or attributes do: {some(serious)}."
    elif only_debug:
        verdict = "Only debug data differs: the code and its data are the same."
    else:
        verdict = "Only notes or layout differ: the code and its data are the same."
    changes.sort(key=lambda change: not change.matters)
    return CubinComparison(False, verdict, only_debug, tuple(kernels), tuple(changes))


def _shown(a: Section | None, b: Section | None) -> tuple[str, str]:
    before, after = _size(a), _size(b)
    return before, f"{after}, other content" if before == after else after


def _size(section: Section | None) -> str:
    if section is None or section.size is None:
        return "present" if section else "absent"
    return f"sm_{section.size}" if section.name == TARGET else count(section.size, section.unit)
