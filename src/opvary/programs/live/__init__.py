"""Checking a running ttnn program on its own tensors. docs/check.md describes the method."""
