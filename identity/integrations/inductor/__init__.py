"""torch.compile: its workers use our store, and its timed choices are recorded and pinned.

Inductor has no public interface, so this package names its private parts directly.
"""
