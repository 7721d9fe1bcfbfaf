"""The kernels of an eager run, and whether a capture has the same ones."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import attrs

from identity.cuda import cupti
from identity.cuda.demangling import prototype
from identity.cuda.nodes import Dim3
from identity.errors import CaptureError
from identity.graph.launches import LaunchSet, brief
from identity.runtime.registry import FINGERPRINT_KERNEL
from identity.text import abridged

_SHOWN = 10

Launched = tuple[str, Dim3, Dim3]  # symbol, grid and block


@attrs.define
class Manifest:
    """Every kernel that ran, on any stream and from any thread, in the order of launch."""

    kernels: tuple[Launched, ...] | None = None  # None until the run has ended


@contextlib.contextmanager
def eager() -> Iterator[Manifest]:
    """Record the kernels that the block launches, to give to a capture as `expect`."""
    manifest = Manifest()
    with cupti.kernels() as kernels:
        yield manifest
    manifest.kernels = tuple(kernel for kernel in kernels if kernel[0] != FINGERPRINT_KERNEL)


def require_match(expected: Manifest | LaunchSet, captured: LaunchSet) -> None:
    """Raises CaptureError that lists the differences, if there are any."""
    if isinstance(expected, LaunchSet):
        title = "the expected launch set"
        lines = [brief(str(difference), 300) for difference in expected.diff(captured)]
    else:
        title, lines = "the eager run", list(_mismatches(expected, captured))
    if lines:
        raise CaptureError(
            "\n  ".join([f"the capture differs from {title}:", *abridged(lines, _SHOWN)])
        )


def _mismatches(manifest: Manifest, captured: LaunchSet) -> Iterator[str]:
    if manifest.kernels is None:
        raise CaptureError("the eager run has not ended; capture after its `with` block")
    # Kernels are counted and not ordered, because work on several streams has no single order.
    ran = Counter(manifest.kernels)
    held = Counter((kernel.symbol, kernel.grid, kernel.block) for kernel in captured.kernels)
    for only, remark in [
        (ran - held, "ran eagerly but not in the graph; it may have gone to another stream"),
        (held - ran, "is in the graph but did not run eagerly; a library may choose differently"),
    ]:
        for (symbol, grid, block), count in only.items():
            yield f"{count} x {brief(prototype(symbol).name)}<<<{grid}, {block}>>> {remark}"
