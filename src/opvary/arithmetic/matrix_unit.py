"""Products and sums as Tensix's matrix unit rounds them. docs/model.md gives the rules."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import TypeVar

import torch

from opvary.arithmetic.rounding import keep_mantissa
from opvary.data.tensor import TILE
from opvary.ops.compute import Compute

Item = TypeVar("Item")
Result = TypeVar("Result")
Step = tuple[torch.Tensor, torch.Tensor]  # activations and weights
Lanes = tuple[torch.Tensor, ...]  # one operand of each step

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
    """The right-hand operand, [..., K, N]. Its parts are kept, for the other bands of rows that it multiplies."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values
        self._parts: dict[str, list[torch.Tensor]] = {}
        self._lanes: dict[str, list[Lanes]] = {}

    def parts(self, fidelity: str) -> list[torch.Tensor]:
        """Return what each phase multiplies by."""
        if fidelity not in self._parts:
            self._parts[fidelity] = _weight_parts(self.values.contiguous(), fidelity)
        return self._parts[fidelity]

    def lanes(self, fidelity: str) -> list[Lanes]:
        """Return what each phase multiplies by, cut into the terms of each step."""
        if fidelity not in self._lanes:
            lanes = _in_lanes(self.values.mT)
            # Transposing is slower than multiplying by a transposed lane.
            lanes = lanes.contiguous().mT if lanes.stride(-1) == 1 else lanes.mT.contiguous()
            self._lanes[fidelity] = [part.unbind() for part in _weight_parts(lanes, fidelity)]
        return self._lanes[fidelity]


def _truncate_operand(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Return a float32 copy, truncated to the mantissa bits that the unit reads. bfloat16 already fits."""
    return values.float() if values.dtype == torch.bfloat16 else keep_mantissa(values, bits)


def _weight_parts(values: torch.Tensor, fidelity: str) -> list[torch.Tensor]:
    """Return the bits of the weights that each phase of this fidelity reads."""
    whole = _truncate_operand(values, 9)
    parts = [high := keep_mantissa(whole, 4)]
    if PHASES[fidelity] > 1:
        parts.append((whole - high).nan_to_num_(0, 0, 0))
    if PHASES[fidelity] > 2:
        # The fourth phase, low by low, is too small to move a rounding, so it joins the third.
        parts.append(whole if fidelity == "HiFi4" else high)
    return parts


def _activation_parts(values: torch.Tensor, fidelity: str) -> list[torch.Tensor]:
    """Return the high bits of the activations, and the low bits if this fidelity reads them."""
    whole = _truncate_operand(values.contiguous(), 10)
    high = keep_mantissa(whole, 6)
    return [high, whole.sub_(high).nan_to_num_(0, 0, 0)] if PHASES[fidelity] > 2 else [high]


def _phases(activations: Sequence[Item], weights: Sequence[Item]) -> list[tuple[Item, Item]]:
    """Pair the parts of the two operands. The first two phases read the activations' high bits."""
    return [(activations[phase // 2], part) for phase, part in enumerate(weights)]


def _in_lanes(values: torch.Tensor) -> torch.Tensor:
    """View [..., K] as [steps, ..., the terms of one step]."""
    return values.unflatten(-1, (-1, _LANES)).movedim(-2, 0)


def _lanes_by_phase(
    left: torch.Tensor, right: Weights, fidelity: str, tile: int
) -> list[tuple[Lanes, Lanes]]:
    """Return the activations and the weights of each step, for each phase."""
    *_, rows, terms = left.shape
    # A step is faster on contiguous operands. In a thin product, BLAS would then add in another order.
    if terms % _LANES == tile % _LANES == 0 and min(rows, right.values.shape[-1]) >= _LANES:
        activations = [part.unbind() for part in _activation_parts(_in_lanes(left), fidelity)]
        return _phases(activations, right.lanes(fidelity))
    widths = [
        min(_LANES, end - lane)
        for start in range(0, terms, tile)
        for end in [min(start + tile, terms)]
        for lane in range(start, end, _LANES)
    ]
    activations = [part.split(widths, -1) for part in _activation_parts(left, fidelity)]
    return _phases(activations, [part.split(widths, -2) for part in right.parts(fidelity)])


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
        phases = [
            list(zip(*phase, strict=True)) for phase in _lanes_by_phase(left_slab, right_slab, fidelity, tile)
        ]
        for first in range(0, len(phases[0]), lanes_per_tile):
            yield [step for phase in phases for step in phase[first : first + lanes_per_tile]]


def _round_accumulator(bits: torch.Tensor) -> None:
    bits.add_(_DOUBLE_ROUNDING).bitwise_and_(_BFLOAT16_MASK)


def product(
    left: torch.Tensor,
    right: Weights,
    compute: Compute,
    *,
    tile: int = TILE,
    packed_every: int = 0,
    reloads: bool = False,
) -> torch.Tensor:
    """Compute `left @ right` for [M, K] and [K, N], or batches of those, as float32 before the final packing.

    `tile` is how many of the terms share a tile; the rest of it holds zeros. With packer accumulation, the
    accumulator is emptied after `packed_every` tiles into a sum in L1, which rounds to nearest even. If the
    kernel `reloads`, it moves that sum back into the accumulator for the last block.
    """
    if compute.fp32_accumulate or left.numel() == 0:
        phases = _phases(_activation_parts(left, compute.fidelity), right.parts(compute.fidelity))
        total = reduce(torch.Tensor.add_, (activations @ weights for activations, weights in phases))
        return _with_infinities(total, lambda: left.float() @ right.values.float())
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
            if reloads and (index + packed_every) * tile >= left.shape[-1]:
                total.copy_(packed)
                packed = None
        for activations, weights in steps:
            add_product(activations, weights)
            _round_accumulator(bits)
    if packed is not None:
        total = packed.add_(total.bfloat16()).float()
    return _with_infinities(total, lambda: left.float() @ right.values.float())


def _with_infinities(total: torch.Tensor, plain: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Take the plain result where `total` is NaN. In torch, an infinity times low bits of zero gives NaN."""
    return torch.where(total.isnan(), plain(), total) if total.sum().isnan() else total


def diagonal_product(left: torch.Tensor, right: Weights, compute: Compute) -> torch.Tensor:
    """Sum [K, M, N] times [K, N] over K, rounding as if every term had its own tile."""
    phases = _phases(_activation_parts(left, compute.fidelity), right.parts(compute.fidelity))
    total = torch.zeros(left.shape[1:])
    for term in range(len(left)):
        for activations, weights in phases:
            total.addcmul_(activations[term], weights[term])
            if not compute.fp32_accumulate:
                _round_accumulator(total.view(torch.int32))
    return _with_infinities(total, lambda: (left.float() * right.values[:, None].float()).sum(0))


def rounded_sum(values: torch.Tensor, dims: Sequence[int], compute: Compute) -> torch.Tensor:
    """Sum over `dims`, which are kept with size 1. The result is float32, before the final packing."""
    if values.numel() == 0:
        return values.float().sum(list(dims), keepdim=True)
    for dim in sorted(dims, reverse=True):
        terms = values.movedim(dim, 0)
        sums = product(torch.ones(1, len(terms)), Weights(terms.reshape(len(terms), -1)), compute)
        values = sums.reshape(1, *terms.shape[1:]).movedim(0, dim)
    return values.float()
