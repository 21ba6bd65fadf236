"""Running variations: each goes to a worker process, and comes back as a result."""
