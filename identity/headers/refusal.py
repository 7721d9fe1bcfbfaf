"""How an analysis ends when it cannot vouch for a compile, and the limits that make it end."""

from identity.errors import IdentityError
from identity.findings import Finding

# A step is about a token, a directive or a line of plain text, and takes under a microsecond.
STEPS = 3_000_000
# Each different file adds two steps for each of its bytes, up to this many.
STEPS_PER_FILE = 1_000_000
MAX_INCLUDE_DEPTH = 200  # as in GCC


class Refusal(IdentityError):
    """Becomes a finding, at the line that the analyser has reached."""

    def __init__(self, message: str, code: str = "unbounded-source") -> None:
        super().__init__(message)
        self.code = code

    def finding(self, file: str, line: int | None = None) -> Finding:
        return Finding(self.code, str(self), file, line or None)


class Budget:
    """Work is paid for before it is done, which bounds memory as well as time."""

    def __init__(self) -> None:
        self.allowed = STEPS
        self.spent = 0

    def earn(self, file_size: int) -> None:
        self.allowed += min(200 + 2 * file_size, STEPS_PER_FILE)

    def spend(self, steps: int) -> None:
        self.spent += steps
        if self.spent > self.allowed:
            raise Refusal(f"preprocessing takes more than {self.allowed:,} steps", "analysis-limit")
