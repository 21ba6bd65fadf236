"""Explain each group of a run's failures: its error pattern, its smallest case and its boundary."""
