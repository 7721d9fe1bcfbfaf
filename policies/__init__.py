"""Policies: the settings and tables that decide which kernels run, as part of the live identity."""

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
