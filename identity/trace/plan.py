"""What a job is to trace, and where."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from identity.errors import InputError

_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


class Plan(NamedTuple):
    folder: str
    run: str  # Each file's name begins with this, so that no other run's is taken for ours.
    operations: Sequence[Sequence[int]] = ()  # the first and last step of each range
    repeat: bool = False  # whether each traced operation is run again on the same inputs
    level: int = 0  # the End of this program's steps, if an earlier run has shown it
    last: int | None = None  # After this step a process waits to be killed.

    @property
    def link(self) -> str:
        """What a report holds to lead to its trace."""
        return f"{self.folder}/{self.run}"

    def has_operations(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.operations)


def ranges(text: str) -> list[tuple[int, int]]:
    """The first and last step of each range in text such as "0,5-9". Raises InputError."""
    found = []
    for part in text.split(","):
        if not (match := _RANGE.fullmatch(part)):
            raise InputError(f"{text!r} is no list of steps; write it as 7 or as 0,5-9")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise InputError(f"the steps {first}-{last} end before they begin")
        found.append((first, last))
    return found
