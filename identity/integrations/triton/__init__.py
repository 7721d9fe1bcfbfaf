"""Triton: its kernels in our store, its loads in the registry, and its choices recorded."""
