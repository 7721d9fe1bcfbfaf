"""CUDA graphs that refuse to replay once something that they baked in has changed.

PyTorch's `capture` is in identity.graph.torch, and `Graphed` in identity.graph.recapture.
"""

from identity.graph.changes import Cause, Change
from identity.graph.guard import live
from identity.graph.launches import LaunchSet
from identity.graph.manifests import Manifest, eager
from identity.graph.streams import Graph, capture

__all__ = ["Cause", "Change", "Graph", "LaunchSet", "Manifest", "capture", "eager", "live"]
