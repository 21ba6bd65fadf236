"""The number formats of Tensix, as operations on the bits of float32."""

import torch

_BFLOAT16_MASK = -0x10000
_BLOCK = 16
_MAGNITUDE_BITS = {"bfloat8_b": 7, "bfloat4_b": 3}


def round_half_away(values: torch.Tensor) -> torch.Tensor:
    """To bfloat16 as the packer does it, where torch would round ties to even. Returns float32."""
    values = values.float().contiguous()
    rounded = (values.view(torch.int32) + 0x8000).bitwise_and_(_BFLOAT16_MASK).view(torch.float32)
    # A sum finds a NaN many times faster than a comparison does.
    return torch.where(values.isnan(), values, rounded) if values.sum().isnan() else rounded


def keep_mantissa(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Cut the mantissa to its top `bits`. Returns float32."""
    return (values.float().contiguous().view(torch.int32) & -(1 << (23 - bits))).view(torch.float32)


def to_bfloat8_b(values: torch.Tensor, *, ties_away: bool = False) -> torch.Tensor:
    return to_block_float(values, "bfloat8_b", ties_away=ties_away)


def to_block_float(values: torch.Tensor, dtype: str, *, ties_away: bool = False) -> torch.Tensor:
    """A few bits of magnitude each, under one exponent for 16 neighbours in a row. Returns bfloat16."""
    levels = 2 ** _MAGNITUDE_BITS[dtype]
    if values.numel() == 0:
        return values.bfloat16()
    rows = values.float().reshape(-1, values.shape[-1] if values.ndim else 1)
    width = rows.shape[1]
    blocks = torch.nn.functional.pad(rows, (0, -width % _BLOCK)).reshape(len(rows), -1, _BLOCK)
    largest = blocks.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    step = keep_mantissa(largest, 0).clamp_min(2.0**-120) / (levels // 2)
    steps = (blocks / step + blocks.sign() / 2).trunc() if ties_away else (blocks / step).round()
    rounded = torch.where(blocks.isfinite(), steps.clamp(1 - levels, levels - 1) * step, blocks)
    return rounded.reshape(len(rows), -1)[:, :width].reshape(values.shape).bfloat16()
