"""Searching an op for the faults that replaying its variations would miss."""

from opvary.explore.explorer import Exploration, explore
from opvary.explore.findings import Discovery
from opvary.explore.seeds import seeds_for

__all__ = ["Discovery", "Exploration", "explore", "seeds_for"]
