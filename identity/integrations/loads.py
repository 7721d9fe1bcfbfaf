"""What the hooks on the frameworks' loads and tuners have in common."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from identity.errors import IdentityWarning, warn


@contextmanager
def harmlessly(framework: str) -> Iterator[None]:
    """A fault in this block is a warning, since the program's own load must go on."""
    try:
        yield
    except Exception as error:
        with suppress(IdentityWarning):  # The program may have made errors of warnings.
            warn(
                f"a kernel of {framework} cannot be identified ({error!r}); "
                f"upgrade kernel-identity, or use an earlier {framework}",
                once=(harmlessly, framework),
            )


def variant_of(*specialisation: object) -> str:
    """A value whose repr holds an address makes the variant unique, which is the safe side."""
    return hashlib.sha256(ascii(specialisation).encode()).hexdigest()


def drain() -> None:
    """Wait for PyTorch's work on the GPU. During a capture nothing can be timed, or waited for."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
