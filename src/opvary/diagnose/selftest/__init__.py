"""Putting the verdict itself to the test, beside two common checks."""
