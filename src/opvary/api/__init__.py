"""What `opvary` exports for use from Python. docs/python.md describes it."""
