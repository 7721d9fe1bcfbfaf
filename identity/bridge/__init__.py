"""Runs the known kernels for a client that has no GPU, through job and done files.

The protocol is that of Open-IOV's CUDA bridge; docs/formats.md states it.
"""
