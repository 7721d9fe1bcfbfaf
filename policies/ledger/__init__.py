"""The verification ledger: its entries, its file, and the policy that requires a pass."""
