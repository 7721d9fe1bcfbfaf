"""The frameworks' settings that can change results, but that no graph's guard needs to check."""

import sys
from contextlib import suppress
from typing import Any


def imported(name: str) -> Any:
    """The module, or None unless the program has finished importing it."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    return module if spec and spec.origin and not getattr(spec, "_initializing", False) else None


def settings() -> dict[str, str]:
    """Those of the frameworks that are imported. Any thread may ask, and gets the same answer."""
    found = {}
    with suppress(Exception):
        if torch := imported("torch"):
            found["torch cpu_capability"] = torch._C._get_cpu_capability()
            found["torch default_dtype"] = str(torch.get_default_dtype())
    return found
