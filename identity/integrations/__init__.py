"""`install`: guard and cache code that you do not own."""

from identity.integrations.installation import install, uninstall

__all__ = ["install", "uninstall"]
