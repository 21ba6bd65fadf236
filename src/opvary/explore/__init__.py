"""Searching an op for the faults that replaying its variations would miss."""

from opvary.explore.findings import Finding
from opvary.explore.search import Exploration, explore
from opvary.explore.seeds import seeds_for

__all__ = ["Exploration", "Finding", "explore", "seeds_for"]
