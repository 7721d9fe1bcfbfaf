"""Why two runs part, with a remedy: from their steps alone, or else from their operations."""
