"""The policy that lets only verified kernels be loaded or captured."""

import os

import attrs

from identity.artifacts import ArtifactIdentity
from identity.cuda import device
from identity.policies.ledger import file as ledger_file
from identity.policies.ledger.entries import DEFAULT_CLAIMS, claims_of, platform
from identity.policies.routes import Candidate
from identity.records import incidental, record


@record("identity.verified")
class Verified:
    """Refuses an artifact unless the ledger has a pass of each claim, on this GPU and driver.

    A library's kernels, such as cuBLAS's, are no artifacts and are let through.
    """

    ledger: str | os.PathLike[str] = incidental(default=attrs.Factory(ledger_file.find))
    claims: tuple[str, ...] = DEFAULT_CLAIMS
    revision: int = 1

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "ledger", os.path.abspath(self.ledger))
        object.__setattr__(self, "claims", claims_of(self.claims))

    def refusal(self, candidate: Candidate) -> str | None:
        if not isinstance(candidate.code, ArtifactIdentity):
            return None
        # Loading names no kernel yet, so a pass of any one in the artifact will do.
        kernel = candidate.name if candidate.stage == "capture" else None
        objection = ledger_file.read(self.ledger).objection(
            candidate.code.digest,
            claims_of(self.claims),
            platform(device.current_ordinal()),
            kernel,
            candidate.code.former_digest,
        )
        return objection and f"{objection} (ledger {self.ledger})"
