"""What changed between two runs, or over a series of them."""
