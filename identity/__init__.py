"""Reproducible, auditable CUDA builds and runs.

Names are imported on first use, so `import identity` costs next to nothing.

PYTEST_DONT_REWRITE: pytest would warn that a plugin's package was imported before it started.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from identity.errors import CacheMissError as CacheMissError
from identity.errors import CaptureError as CaptureError
from identity.errors import CompileError as CompileError
from identity.errors import DisagreementError as DisagreementError
from identity.errors import IdentityError as IdentityError
from identity.errors import IdentityWarning as IdentityWarning
from identity.errors import PolicyError as PolicyError
from identity.errors import StaleGraphError as StaleGraphError
from identity.errors import UncacheableError as UncacheableError
from identity.errors import VerificationError as VerificationError

if TYPE_CHECKING:
    from identity import audit as audit
    from identity import cache as cache
    from identity import graph as graph
    from identity import policies as policies
    from identity import verify as verify
    from identity.artifacts import ArtifactSet as ArtifactSet
    from identity.audit.agree import agree as agree
    from identity.cache import Artifact as Artifact
    from identity.cache import compile as compile
    from identity.integrations import install as install
    from identity.integrations import uninstall as uninstall
    from identity.records import record as record

__version__ = "0.1.0"

_PACKAGES = ("audit", "cache", "graph", "policies", "verify")
_HOMES = {
    "Artifact": "cache",
    "ArtifactSet": "artifacts",
    "agree": "audit.agree",
    "compile": "cache",
    "install": "integrations",
    "record": "records",
    "uninstall": "integrations",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"identity.{name}")
    if name in _HOMES:
        value = globals()[name] = getattr(import_module(f"identity.{_HOMES[name]}"), name)
        return value
    raise AttributeError(f"module 'identity' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_PACKAGES, *_HOMES})
