"""`compile`: its arguments, one build and its evidence, and why a request misses."""
