"""The number formats of Tensix, as operations on the bits of float32."""

import torch

from opvary.ops.block_floats import to_block_float

_BFLOAT16_MASK = -0x10000


def round_half_away(values: torch.Tensor) -> torch.Tensor:
    """Round to bfloat16 with ties away from zero, as the packer does. The result is float32."""
    values = values.float().contiguous()
    rounded = (values.view(torch.int32) + 0x8000).bitwise_and_(_BFLOAT16_MASK).view(torch.float32)
    # A sum finds a NaN many times faster than a comparison does.
    return torch.where(values.isnan(), values, rounded) if values.sum().isnan() else rounded


def keep_mantissa(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Cut the mantissa to its top `bits`. Returns float32."""
    return (values.float().view(torch.int32) & -(1 << (23 - bits))).view(torch.float32)


def to_bfloat8_b(values: torch.Tensor, *, ties_away: bool = False) -> torch.Tensor:
    return to_block_float(values, "bfloat8_b", ties_away=ties_away)
