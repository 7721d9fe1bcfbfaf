"""Findings: what was noticed, where, and what to do. docs/findings.md explains every code."""

import enum

from identity.records import label, record


class Severity(enum.StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


@record("identity.finding")
class Finding:
    code: str = label()
    message: str
    file: str | None = None
    line: int | None = None
    severity: Severity = Severity.WARNING
    remedy: str = ""

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        text = f"{self.message} [{self.code}]"
        return f"{place}: {text}" if place else text
