"""The kernel API: what a file in `kernels/` imports, and how such files are loaded."""
