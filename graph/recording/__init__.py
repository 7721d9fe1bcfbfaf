"""From a capture to its launch set and its guard."""

from identity.graph.recording.lifecycle import Recording
from identity.graph.recording.options import Options

__all__ = ["Options", "Recording"]
