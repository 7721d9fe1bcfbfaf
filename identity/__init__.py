"""Reproducible, auditable CUDA builds and runs.

Names are imported on first use, so `import identity` costs next to nothing.

PYTEST_DONT_REWRITE: pytest would warn that a plugin's package was imported before it started.
"""

from typing import TYPE_CHECKING

from identity import lazy
from identity.errors import (
    CacheMissError,
    CaptureError,
    CompileError,
    DisagreementError,
    DriverError,
    IdentityError,
    IdentityWarning,
    InputError,
    PinError,
    PolicyError,
    StaleGraphError,
    ToolchainError,
    UncacheableError,
    VerificationError,
)
from identity.version import __version__

if TYPE_CHECKING:
    from identity import audit, cache, graph, policies, trace, verify
    from identity.artifacts import ArtifactSet
    from identity.audit.ranks.agree import agree
    from identity.cache import Artifact, compile
    from identity.installing import install
    from identity.integrations import uninstall
    from identity.records import record

__all__ = [
    "Artifact",
    "ArtifactSet",
    "CacheMissError",
    "CaptureError",
    "CompileError",
    "DisagreementError",
    "DriverError",
    "IdentityError",
    "IdentityWarning",
    "InputError",
    "PinError",
    "PolicyError",
    "StaleGraphError",
    "ToolchainError",
    "UncacheableError",
    "VerificationError",
    "__version__",
    "agree",
    "audit",
    "cache",
    "compile",
    "graph",
    "install",
    "policies",
    "record",
    "trace",
    "uninstall",
    "verify",
]

__getattr__, __dir__ = lazy.exports(
    __name__,
    {
        **{name: name for name in ("audit", "cache", "graph", "policies", "trace", "verify")},
        "Artifact": "cache",
        "ArtifactSet": "artifacts",
        "agree": "audit.ranks.agree",
        "compile": "cache",
        "install": "installing",
        "record": "records",
        "uninstall": "integrations",
    },
)
