"""What one machine keeps: the private store, and the memory cache in front of it."""
