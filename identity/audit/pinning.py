"""The choices of a report, for a run that is to make them again."""

import os
from pathlib import Path

from identity.audit.model import Report
from identity.choices import Choice
from identity.errors import InputError
from identity.settings import RANK_VARIABLES


def of_this_rank(path: Path) -> Path:
    """In a job of several ranks, each has a report of its own."""
    for rank, size in RANK_VARIABLES.items():
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size) not in (None, "1"):
            return path.with_name(f"{path.stem}.rank{os.environ[rank]}{path.suffix}")
    return path


def find(path: Path) -> Path:
    """If there is no such file, a rank pins its own among the reports of that name."""
    return path if path.exists() or not (own := of_this_rank(path)).exists() else own


def is_pinnable(report: Report) -> bool:
    return any(runtime.live and runtime.live.choices is not None for runtime in report.runtimes)


def choices(report: Report, name: object, role: str | None = None) -> list[Choice]:
    """Where processes differ, those of this role count, and then the first. Raises InputError."""
    if not is_pinnable(report):
        raise InputError(
            f"{name} cannot be pinned, since it does not record tuning choices; "
            "make one with identity run, or with identity.audit.report() under install()"
        )
    own = [worker.runtime for worker in report.workers or () if worker.role == role]
    found: list[Choice] = []
    for live in filter(None, (runtime.live for runtime in (*own, *report.runtimes))):
        answered = {choice.question for choice in found}
        found += [choice for choice in live.choices or () if choice.question not in answered]
    return found
