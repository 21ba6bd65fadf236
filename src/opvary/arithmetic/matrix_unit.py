"""Products and sums as Tensix's matrix unit rounds them. docs/model.md gives the rules."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, reduce
from typing import TypeVar

import torch

from opvary.arithmetic.rounding import keep_mantissa
from opvary.data.tensor import TILE
from opvary.ops.compute import Compute

Item = TypeVar("Item")
Result = TypeVar("Result")
Step = tuple[torch.Tensor, torch.Tensor]  # activations and weights

PHASES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}
# An accumulator of this many elements stays in the L2 cache through its thousands of steps.
BLOCK_ELEMENTS = 128 * 1024
_LANES = 16  # the terms that one step adds
# Rounding half away to three bits below an ulp, and then half away to the ulp, is one step on the bits.
_DOUBLE_ROUNDING = torch.tensor(0x9000, dtype=torch.int32)
_BFLOAT16_MASK = torch.tensor(-0x10000, dtype=torch.int32)
_FEW_ROWS = 64
_MAX_THREADS = 4  # each step takes the GIL, so more threads would only wait for it
_count = min(os.cpu_count() or 1, _MAX_THREADS)


def use_threads(count: int) -> None:
    global _count
    _count = min(count, _MAX_THREADS)


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map `work` over the items in a thread pool.

    A step of the matrix unit lasts microseconds, too short for torch's own threads, so each thread takes
    whole blocks. Blocks are cut the same way for any number of threads, so the result does not depend on the
    machine.
    """
    items = list(items)
    if min(_count, len(items)) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return list(pool.map(work, items))


class Weights:
    """The right-hand operand, [..., K, N], with its high and low mantissa bits split off and cached."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values

    @cached_property
    def whole(self) -> torch.Tensor:
        return _truncate_operand(self.values, 9)

    @cached_property
    def high(self) -> torch.Tensor:
        return keep_mantissa(self.whole, 4)

    @cached_property
    def low(self) -> torch.Tensor:
        return _remainder(self.whole, self.high)


def _truncate_operand(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Return float32 values, truncated to the mantissa bits that the unit reads. bfloat16 already fits."""
    return values.contiguous().float() if values.dtype == torch.bfloat16 else keep_mantissa(values, bits)


def _remainder(whole: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    return (whole - high).nan_to_num_(0, 0, 0)


def _phases(left: torch.Tensor, right: Weights, fidelity: str) -> list[Step]:
    """Return the parts of the operands that are multiplied in each phase of this fidelity."""
    left = _truncate_operand(left, 10)
    high = keep_mantissa(left, 6)
    phases = [(high, right.high)]
    if PHASES[fidelity] > 1:
        phases.append((high, right.low))
    if PHASES[fidelity] > 2:
        # The fourth phase, low by low, is too small to move a rounding, so it joins the third.
        phases.append((_remainder(left, high), right.whole if fidelity == "HiFi4" else right.high))
    return phases


def _steps_by_tile(left: torch.Tensor, right: Weights, fidelity: str, tile: int) -> Iterator[list[Step]]:
    """Yield, for each tile of the sum, the operands of its dot products in the order of addition."""
    terms = left.shape[-1]
    # With few rows, splitting the weights is most of the work, so do it in slabs that fit the CPU's cache.
    slab = max(BLOCK_ELEMENTS * terms // max(right.values.numel(), 1) // tile, 1) * tile
    slabs: Iterable[tuple[torch.Tensor, Weights]] = [(left, right)]
    if left.shape[-2] <= _FEW_ROWS and slab < terms:
        slabs = zip(left.split(slab, -1), map(Weights, right.values.split(slab, -2)), strict=True)
    lanes_per_tile = -(-tile // _LANES)
    for left_slab, right_slab in slabs:
        length = left_slab.shape[-1]
        widths = [
            min(_LANES, end - lane)
            for start in range(0, length, tile)
            for end in [min(start + tile, length)]
            for lane in range(start, end, _LANES)
        ]
        phases = [
            list(zip(activations.split(widths, -1), weights.split(widths, -2), strict=True))
            for activations, weights in _phases(left_slab, right_slab, fidelity)
        ]
        for first in range(0, len(widths), lanes_per_tile):
            yield [step for phase in phases for step in phase[first : first + lanes_per_tile]]


def _round_accumulator(bits: torch.Tensor) -> None:
    bits.add_(_DOUBLE_ROUNDING).bitwise_and_(_BFLOAT16_MASK)


def product(
    left: torch.Tensor, right: Weights, compute: Compute, *, tile: int = TILE, packed_every: int = 0
) -> torch.Tensor:
    """Compute `left @ right` for [M, K] and [K, N], or batches of those, as float32 before the final packing.

    `tile` is how many of the terms share a tile; the rest of it holds zeros. With packer accumulation, the
    accumulator is emptied after `packed_every` tiles into a sum in L1, which rounds to nearest even.
    """
    if compute.fp32_accumulate or left.numel() == 0:
        sums = (activations @ weights for activations, weights in _phases(left, right, compute.fidelity))
        return reduce(torch.Tensor.add_, sums)
    total = torch.zeros(*left.shape[:-1], right.values.shape[-1])
    bits = total.view(torch.int32)
    add_product = total.addmm_ if total.ndim == 2 else total.baddbmm_
    packed = None
    if packed_every and compute.packer_l1_accumulate:
        packed = torch.zeros_like(total, dtype=torch.bfloat16)
    for index, steps in enumerate(_steps_by_tile(left, right, compute.fidelity, tile)):
        if packed is not None and index and index % packed_every == 0:
            packed += total.bfloat16()
            total.zero_()
        for activations, weights in steps:
            add_product(activations, weights)
            _round_accumulator(bits)
    return total if packed is None else packed.add_(total.bfloat16()).float()


def diagonal_product(left: torch.Tensor, right: Weights, compute: Compute) -> torch.Tensor:
    """Sum [K, M, N] times [K, N] over K, rounding as if every term had its own tile."""
    phases = _phases(left, right, compute.fidelity)
    total = torch.zeros(left.shape[1:])
    for term in range(len(left)):
        for activations, weights in phases:
            total.addcmul_(activations[term], weights[term])
            if not compute.fp32_accumulate:
                _round_accumulator(total.view(torch.int32))
    return total


def rounded_sum(values: torch.Tensor, dims: Sequence[int], compute: Compute) -> torch.Tensor:
    """Sum over `dims`, which are kept with size 1. The result is float32, before the final packing."""
    if values.numel() == 0:
        return values.float().sum(list(dims), keepdim=True)
    for dim in sorted(dims, reverse=True):
        terms = values.movedim(dim, 0)
        sums = product(torch.ones(1, len(terms)), Weights(terms.reshape(len(terms), -1)), compute)
        if sums.sum().isnan():  # in torch, the zero low bits of the ones turn an infinity into NaN
            sums = torch.where(sums.isnan(), terms.float().sum(0).reshape(1, -1), sums)
        values = sums.reshape(1, *terms.shape[1:]).movedim(0, dim)
    return values.float()
