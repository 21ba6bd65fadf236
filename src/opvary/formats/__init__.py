"""Readers and writers: variation files, and the formats of other tools."""
