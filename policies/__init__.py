"""Policies: the settings and tables that decide which kernels run, as part of the live identity.

Names are imported on first use, because install() needs only the history of settings.
"""

from typing import TYPE_CHECKING

from identity import lazy

if TYPE_CHECKING:
    from identity.policies.declared import LivePolicy, declare, get, live, withdraw
    from identity.policies.ledger.policy import Verified
    from identity.policies.routes import Candidate, Contracts, Route

__all__ = [
    "Candidate",
    "Contracts",
    "LivePolicy",
    "Route",
    "Verified",
    "declare",
    "get",
    "live",
    "withdraw",
]

__getattr__, __dir__ = lazy.exports(
    __name__,
    {
        **dict.fromkeys(("LivePolicy", "declare", "get", "live", "withdraw"), "declared"),
        **dict.fromkeys(("Candidate", "Contracts", "Route"), "routes"),
        "Verified": "ledger.policy",
    },
)
