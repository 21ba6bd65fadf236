"""From a failed case to a script that needs only torch and ttnn, confirmed, with its bug report."""
