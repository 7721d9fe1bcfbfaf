"""What exactly ran here, and what differs from there."""

from identity.audit.comparison.changes import Change
from identity.audit.comparison.reports import compare
from identity.audit.document import read, write
from identity.audit.gather import report, runtime
from identity.audit.model import Report, Runtime

__all__ = ["Change", "Report", "Runtime", "compare", "read", "report", "runtime", "write"]
