"""CUDA graphs that refuse to replay once something that they baked in has changed.

PyTorch's `capture` is in identity.graph.torch, and `Graphed` in identity.graph.recapture. Names are
imported on first use, since a report needs launch sets but not the code that captures them.
"""

from typing import TYPE_CHECKING

from identity import lazy

if TYPE_CHECKING:
    from identity.graph.guard.changes import Cause, Change
    from identity.graph.guard.guard import live
    from identity.graph.launches import LaunchSet
    from identity.graph.recording.eager import Manifest, eager
    from identity.graph.streams import Graph, capture

__all__ = ["Cause", "Change", "Graph", "LaunchSet", "Manifest", "capture", "eager", "live"]

__getattr__, __dir__ = lazy.exports(
    __name__,
    {
        "Cause": "guard.changes",
        "Change": "guard.changes",
        "Graph": "streams",
        "LaunchSet": "launches",
        "Manifest": "recording.eager",
        "capture": "streams",
        "eager": "recording.eager",
        "live": "guard.guard",
    },
)
