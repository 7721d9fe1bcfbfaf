"""Guarded CUDA graphs for PyTorch."""

from identity.graph.torch.capturing import Graph, begin, capture, finish

__all__ = ["Graph", "begin", "capture", "finish"]
