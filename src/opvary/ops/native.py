from opvary.ops.placement import OUTPUT_NAMES

__all__ = ["OUTPUT_NAMES"]
