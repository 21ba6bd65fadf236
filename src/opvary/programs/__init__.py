"""Checking whole programs."""
