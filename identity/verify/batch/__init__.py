"""Batch invariance: where the rows are, which batches to make of them, and what that shows."""
