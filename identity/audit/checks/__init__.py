"""Findings about a report: those that always apply, and those of a project's rules."""
