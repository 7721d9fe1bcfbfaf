"""What a check found."""

from collections.abc import Iterator

from identity.errors import VerificationError
from identity.policies.ledger.entries import Claim, Outcome
from identity.records import record

_CLAIM_WIDTH = 12


@record("identity.verification-result")
class Result:
    dtype: str
    claim: Claim
    outcome: Outcome
    evidence: str
    skipped: bool = False  # the ledger had this pass already

    def __str__(self) -> str:
        return self._line(_CLAIM_WIDTH)

    def _line(self, width: int) -> str:
        source = " (from the ledger)" if self.skipped else ""
        return f"{self.dtype:8}  {self.claim:{width}}  {self.outcome:4}  {self.evidence}{source}"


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
        width = max([_CLAIM_WIDTH, *(len(result.claim) for result in self.results)])
        return "\n  ".join([title, *(result._line(width) for result in self.results)])

    def require(self) -> "Verdict":
        """Raises VerificationError, with the evidence, unless the verdict is true."""
        if not self:
            raise VerificationError(str(self))
        return self
