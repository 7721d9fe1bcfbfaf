"""Whether a graph is still what it was captured to be."""
