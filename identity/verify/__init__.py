"""Evidence that GPU code behaves: claims checked by running it, and kept in a ledger.

Names are imported on first use, since every pytest run imports this package for its plugin.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from identity.verify.harness import check
    from identity.verify.probes import DTYPES, Probe
    from identity.verify.verdict import Verdict

__all__ = ["DTYPES", "Probe", "Verdict", "check"]

_HOMES = {"DTYPES": "probes", "Probe": "probes", "Verdict": "verdict", "check": "harness"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
