"""Finding, reducing and explaining faults, and testing a new chip or opvary's own verdict."""
