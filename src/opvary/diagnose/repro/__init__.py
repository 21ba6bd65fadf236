"""Turn a failed case into a script that needs only torch and ttnn, and draft its bug report."""
