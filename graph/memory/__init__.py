"""Which allocation holds an address, and how its end is seen."""
