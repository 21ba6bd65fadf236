"""Bringing up a new chip or build."""
