"""Being replaced by `opvary.search.patterns`."""

from opvary.search.patterns import UNNAMED, effects_of

__all__ = ["UNNAMED", "effects_of"]
