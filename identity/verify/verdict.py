"""What a check found."""

from collections.abc import Iterator

from identity.errors import VerificationError
from identity.policies.ledger.entries import Claim, Outcome
from identity.records import record


@record("identity.verification-result")
class Result:
    dtype: str
    claim: Claim
    outcome: Outcome
    evidence: str
    skipped: bool = False  # the ledger had this pass already

    def __str__(self) -> str:
        source = " (from the ledger)" if self.skipped else ""
        return f"{self.dtype:8}  {self.claim:12}  {self.outcome:4}  {self.evidence}{source}"


@record("identity.verdict")
class Verdict:
    """True if some claim passed and none failed."""

    name: str
    results: tuple[Result, ...]

    def __bool__(self) -> bool:
        outcomes = {result.outcome for result in self.results}
        return Outcome.PASS in outcomes and Outcome.FAIL not in outcomes

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __str__(self) -> str:
        title = f"{self.name} {'passed' if self else 'did not pass'} verification"
        return "\n  ".join(map(str, (title, *self.results)))

    def require(self) -> "Verdict":
        """Raises VerificationError, with the evidence, unless the verdict is true."""
        if not self:
            raise VerificationError(str(self))
        return self
