"""What triage and explore share: mutating a case, running within a budget, shrinking, telling failures apart."""
