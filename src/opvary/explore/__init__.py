"""Searching an op for the faults that replaying its variations would miss."""

from opvary.explore.findings import Discovery
from opvary.explore.search import Exploration, explore
from opvary.search.seeds import seeds_for

Finding = Discovery  # as it was released

__all__ = ["Discovery", "Exploration", "Finding", "explore", "seeds_for"]
