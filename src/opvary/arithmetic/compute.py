"""The matrix unit's setup for an ATen op, by its short name."""

from opvary.ops import record_of
from opvary.ops.compute import HIGHEST, Compute

__all__ = ["HIGHEST", "Compute", "default_compute"]


def default_compute(op_name: str, dtype: str, chip: str = "blackhole") -> Compute:
    """What ttnn uses when it is given no config, and so what a single override is laid over."""
    return record_of(f"aten.{op_name}").defaults_on(chip, dtype)
