from opvary.ops.table import stem_of

__all__ = ["stem_of"]
