"""Tracing each operation of the chosen steps, and of every capture, whose replays may be in one."""
