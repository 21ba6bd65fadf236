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
BLOCK_ELEMENTS = 128 * 1024


class Weights:
    """The right-hand operand, [..., K, N], split once into the parts that the multipliers take."""

    def __init__(self, values: torch.Tensor) -> None:
        self.whole = keep_mantissa(values, 9)
        self.high = keep_mantissa(values, 4)
        self.low = _remainder(self.whole, self.high)


def _remainder(whole: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    return (whole - high).nan_to_num_(0, 0, 0)


def _phases(left: torch.Tensor, right: Weights, fidelity: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    is_narrow, left = left.dtype == torch.bfloat16, left.float()
    high = keep_mantissa(left, 6)
    phases = [(high, right.high), (high, right.low)][: _PHASES[fidelity]]
    if _PHASES[fidelity] > 2:
        # The fourth phase, low by low, is too small to move a rounding, so it joins the third.
        low = _remainder(left if is_narrow else keep_mantissa(left, 10), high)
        phases.append((low, right.whole if fidelity == "HiFi4" else right.high))
    return phases


def _round_accumulator(bits: torch.Tensor) -> None:
    bits.add_(_DOUBLE_ROUNDING).bitwise_and_(_BFLOAT16_MASK)


def product(
    left: torch.Tensor, right: Weights, compute: Compute, *, tile: int = TILE, packed_every: int = 0
) -> torch.Tensor:
    """`left @ right` for [M, K] and [K, N], or batches of those, as float32 before the final packing.

    `tile` is how many of the terms share a tile; the rest of it holds zeros. With packer accumulation, the
    accumulator is emptied after `packed_every` tiles into a sum in L1, which rounds to nearest even.
    """
    phases = _phases(left, right, compute.fidelity)
    if compute.fp32_accumulate or left.numel() == 0:
        return torch.stack([activations @ weights for activations, weights in phases]).sum(0)
    total = torch.zeros(*left.shape[:-1], right.whole.shape[-1])
    bits = total.view(torch.int32)
    add_product = total.addmm_ if total.ndim == 2 else total.baddbmm_
    starts = range(0, left.shape[-1], tile)
    widths = [
        min(_LANES, end - lane)
        for start in starts
        for end in [min(start + tile, left.shape[-1])]
        for lane in range(start, end, _LANES)
    ]
    lanes = [list(zip(a.split(widths, -1), w.split(widths, -2), strict=True)) for a, w in phases]
    lanes_per_tile = -(-tile // _LANES)
    packed = (
        torch.zeros_like(total, dtype=torch.bfloat16)
        if packed_every and compute.packer_l1_accumulate
        else None
    )
    for index in range(len(starts)):
        if packed is not None and index and index % packed_every == 0:
            packed += total.bfloat16()
            total.zero_()
        for phase in lanes:
            for activations, weights in phase[index * lanes_per_tile : (index + 1) * lanes_per_tile]:
                add_product(activations, weights)
                _round_accumulator(bits)
    return total if packed is None else packed.add_(total.bfloat16()).float()


def diagonal_product(left: torch.Tensor, right: Weights, compute: Compute) -> torch.Tensor:
    """The sum over K of [K, M, N] times [K, N], where every term has a tile to itself."""
    phases = _phases(left, right, compute.fidelity)
    total = torch.zeros(left.shape[1:])
    for term in range(len(left)):
        for activations, weights in phases:
            total.addcmul_(activations[term], weights[term])
            if not compute.fp32_accumulate:
                _round_accumulator(total.view(torch.int32))
    return total
