"""A matrix product as Tensix's matrix unit rounds it. docs/model.md gives the method."""

import torch

from opvary.arithmetic.compute import Compute
from opvary.arithmetic.rounding import keep_mantissa

TILE = 32
_LANES = 16
_PHASES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}
# Rounding half away to three bits below an ulp, and then half away to the ulp, is one step on the bits.
_DOUBLE_ROUNDING = torch.tensor(0x9000, dtype=torch.int32)
_BFLOAT16_MASK = torch.tensor(-0x10000, dtype=torch.int32)
# An accumulator of this many elements stays in the L2 cache through its thousands of steps.
BLOCK_ELEMENTS = 96 * 1024


class Weights:
    """The right-hand operand, [..., K, N], split once into the parts that the multipliers take."""

    def __init__(self, values: torch.Tensor) -> None:
        self.whole = keep_mantissa(values, 9)
        self.high = keep_mantissa(values, 4)
        self.low = _remainder(self.whole, self.high)


def _remainder(whole: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    return (whole - high).nan_to_num_(0, 0, 0)


def product(left: torch.Tensor, right: Weights, compute: Compute) -> torch.Tensor:
    """`left @ right` for [M, K] and [K, N], or batches of those, as float32 before the final packing."""
    whole = keep_mantissa(left, 10)
    high = keep_mantissa(left, 6)
    phases = [(high, right.high), (high, right.low)][: _PHASES[compute.fidelity]]
    if _PHASES[compute.fidelity] > 2:
        # The fourth phase, low by low, is too small to move a rounding, so it joins the third.
        phases.append((_remainder(whole, high), right.whole if compute.fidelity == "HiFi4" else right.high))
    if compute.fp32_accumulate or left.numel() == 0:
        return torch.stack([activations @ weights for activations, weights in phases]).sum(0)
    total = torch.zeros(*left.shape[:-1], right.whole.shape[-1])
    bits = total.view(torch.int32)
    add_product = total.addmm_ if total.ndim == 2 else total.baddbmm_
    lanes = [list(zip(a.split(_LANES, -1), w.split(_LANES, -2), strict=True)) for a, w in phases]
    for first in range(0, len(lanes[0]), TILE // _LANES):
        for phase in lanes:
            for activations, weights in phase[first : first + TILE // _LANES]:
                add_product(activations, weights)
                bits.add_(_DOUBLE_ROUNDING).bitwise_and_(_BFLOAT16_MASK)
    return total
