"""Evidence that GPU code behaves: claims checked by running it, and kept in a ledger.

Names are imported on first use, since every pytest run imports this package for its plugin.
"""

from typing import TYPE_CHECKING

from identity import lazy

if TYPE_CHECKING:
    from identity.verify.harness import check
    from identity.verify.probes import DTYPES, Probe
    from identity.verify.verdict import Verdict

__all__ = ["DTYPES", "Probe", "Verdict", "check"]


__getattr__, __dir__ = lazy.exports(
    __name__, {"DTYPES": "probes", "Probe": "probes", "Verdict": "verdict", "check": "harness"}
)
