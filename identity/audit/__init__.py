"""What exactly ran here, and what differs from there."""

from identity.audit.document import read, write
from identity.audit.gather import report, runtime
from identity.audit.model import Report, Runtime

__all__ = ["Report", "Runtime", "read", "report", "runtime", "write"]
