"""Where two runs' bits part, and why. docs/trace.md is the manual."""

from typing import Any

from identity.trace.marks import note, step

__all__ = ["fingerprint", "note", "step"]


def fingerprint(tensor: Any) -> int:
    """A 64-bit value of a tensor's dtype, shape and bits, the same on any device.

    Raises InputError for a tensor whose elements cannot be read, such as one on the meta device.
    """
    from identity.trace.fingerprints.tensors import of_all  # This imports PyTorch.

    return of_all([tensor])[0]
