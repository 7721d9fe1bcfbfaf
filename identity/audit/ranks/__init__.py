"""Whether the ranks of a job agree."""
