"""Searching an op for the faults that replaying its variations would miss."""

from opvary.triage.explore.findings import Finding
from opvary.triage.explore.search import Exploration, explore
from opvary.triage.explore.seeds import seeds_for

__all__ = ["Exploration", "Finding", "explore", "seeds_for"]
