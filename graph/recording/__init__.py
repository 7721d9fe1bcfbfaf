"""From a capture to its launch set and its guard."""

from identity.graph.recording.lifecycle import Options, Recording

__all__ = ["Options", "Recording"]
