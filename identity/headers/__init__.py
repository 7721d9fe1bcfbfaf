"""Finds every path that can affect a compile. docs/headers.md explains how."""

# Part of every key. Raise it when a fault is mended that could have left a manifest incomplete.
REVISION = 2
