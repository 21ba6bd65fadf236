"""Variations, results and stored runs, as plain data. Nothing here imports torch."""
