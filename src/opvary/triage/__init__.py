"""Finding, explaining and reproducing faults."""
