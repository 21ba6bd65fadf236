"""Rounding to ttnn's block floats, bfloat8_b and bfloat4_b."""

import torch

from opvary.data.tensor import BLOCK_WIDTH

_MAGNITUDE_BITS = {"bfloat8_b": 7, "bfloat4_b": 3}
_EXPONENT_MASK = 0x7F800000


def block_steps(values: torch.Tensor, dtype: str) -> torch.Tensor:
    """Return the spacing of representable values at each element.

    Each block of 16 neighbours in a row shares the exponent of its largest element.
    """
    rows = values.float().reshape(-1, values.shape[-1] if values.ndim else 1)
    width = rows.shape[1]
    blocks = torch.nn.functional.pad(rows, (0, -width % BLOCK_WIDTH)).reshape(len(rows), -1, BLOCK_WIDTH)
    largest = blocks.nan_to_num(0, 0, 0).abs().amax(-1)
    power = (largest.view(torch.int32) & _EXPONENT_MASK).view(torch.float32).clamp_min(2.0**-120)
    steps = power / 2 ** (_MAGNITUDE_BITS[dtype] - 1)
    return steps.repeat_interleave(BLOCK_WIDTH, -1)[:, :width].reshape(values.shape)


def to_block_float(values: torch.Tensor, dtype: str, *, ties_away: bool = False) -> torch.Tensor:
    """Round to a block float. The result is bfloat16, which holds every such value exactly."""
    if values.numel() == 0:
        return values.bfloat16()
    values, step, most = values.float(), block_steps(values, dtype), 2 ** _MAGNITUDE_BITS[dtype] - 1
    steps = (values / step + values.sign() / 2).trunc() if ties_away else (values / step).round()
    return torch.where(values.isfinite(), steps.clamp(-most, most) * step, values).bfloat16()
