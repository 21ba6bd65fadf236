from opvary.ops.probes import FAR

__all__ = ["FAR"]
