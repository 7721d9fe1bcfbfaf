"""Signed entries that machines share, through the remote tier or a bundle."""
