"""A difference as people read it."""

import json
import re
from collections.abc import Iterable

from identity.records import added, record

_DIGEST = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b")


@record("identity.report-change")
class Change:
    area: str  # such as "policy", "source" or "library"
    subject: str
    before: str
    after: str
    matters: bool = True  # whether it can change results
    unknown: bool = False  # a side is not known, so the two cannot be called the same
    remedy: str = ""  # for what is unknown
    recorded: bool = added(default=True)  # False if one report could not hold it

    def __str__(self) -> str:
        if self.unknown and self.before == self.after:
            return f"{self.area} {self.subject}: unknown in both"
        return f"{self.area} {self.subject}: {self.before} -> {self.after}"


def remedies(changes: Iterable[Change]) -> list[str]:
    return list(dict.fromkeys(c.remedy for c in changes if c.matters and c.remedy))


def spell(value: object, missing: str = "absent") -> str:
    """A JSON value, with its digests cut short."""
    if value is None:
        return missing
    is_text = isinstance(value, str) and value
    text = str(value) if is_text else json.dumps(value, ensure_ascii=False, default=str)
    return _DIGEST.sub(r"\1", text)
