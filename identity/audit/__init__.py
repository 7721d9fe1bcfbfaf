"""What exactly ran here, and what differs from there.

Names are imported on first use, since every process under `identity run` imports this package.
"""

from typing import TYPE_CHECKING

from identity import lazy

if TYPE_CHECKING:
    from identity.audit.comparison.changes import Change
    from identity.audit.comparison.reports import compare
    from identity.audit.document import read, write
    from identity.audit.gather import report, runtime
    from identity.audit.model import Report, Runtime

__all__ = ["Change", "Report", "Runtime", "compare", "read", "report", "runtime", "write"]

__getattr__, __dir__ = lazy.exports(
    __name__,
    {
        "Change": "comparison.changes",
        "Report": "model",
        "Runtime": "model",
        "compare": "comparison.reports",
        "read": "document",
        "report": "gather",
        "runtime": "gather",
        "write": "document",
    },
)
