"""Searching an op for the faults that replaying its variations would miss."""
