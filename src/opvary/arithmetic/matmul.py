"""A matrix product as ttnn lays it out, when it chooses the program itself."""

from functools import partial

import torch

from opvary.arithmetic.matrix_unit import BLOCK_ELEMENTS, Weights, in_threads, product
from opvary.data.tensor import TILE
from opvary.ops.compute import GRIDS, Compute

_CORE_TILES = 16  # the side of the largest block of outputs that one core takes
_NARROW = 8  # an output with a larger aspect ratio than this runs on one line of cores
_MAX_BLOCK_COLUMNS = 256


def is_on_one_line(rows: int, columns: int, chip: str) -> bool:
    """Return whether ttnn spreads an output of this size along one line of cores, and not over the 2-D grid."""
    shorter, longer = sorted(-(-size // TILE) for size in (rows, columns))
    return (
        shorter <= 1
        or longer // shorter > _NARROW
        or shorter <= _CORE_TILES < longer <= _CORE_TILES * GRIDS[chip][1]
    )


def tiles_per_block(rows: int, terms: int, columns: int, chip: str = "blackhole") -> int:
    """Return how many tiles of a sum ttnn adds in the accumulator before it hands them to the packer."""
    length, grid_width = -(-terms // TILE), GRIDS[chip][0]
    if is_on_one_line(rows, columns, chip):
        return 1 if length % 2 else 2
    return 1 if length % grid_width else length // grid_width


def matmul(
    left: torch.Tensor, right: torch.Tensor, compute: Compute, block: int | None = None
) -> torch.Tensor:
    """Multiply [..., M, K] by [..., K, N], as float32 before the final packing.

    `block` is `tiles_per_block` of the whole product, where this is only a sample of it.
    """
    *_, rows, terms = left.shape
    columns = right.shape[-1]
    block = block or tiles_per_block(rows, terms, columns, compute.chip)
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if not (left.numel() and right.numel()):
        return torch.zeros(*batch, rows, columns)
    if right.shape[:-2].numel() == 1:
        lefts, rights = left.reshape(1, -1, terms), right.reshape(1, terms, columns)
    else:
        lefts, rights = (tensor.expand(*batch, -1, -1).flatten(0, -3) for tensor in (left, right))
    outputs = torch.empty(*lefts.shape[:2], columns)
    width = min(columns, max(_MAX_BLOCK_COLUMNS, BLOCK_ELEMENTS // lefts.shape[1]))
    height = min(lefts.shape[1], BLOCK_ELEMENTS // width)
    depth = max(BLOCK_ELEMENTS // (height * width), 1)
    for left_batch, right_batch, target in zip(
        *(tensor.split(depth) for tensor in (lefts, rights, outputs)), strict=True
    ):
        for strip, strip_target in zip(right_batch.split(width, -1), target.split(width, -1), strict=True):
            weights = Weights(strip)
            bands = zip(left_batch.split(height, 1), strip_target.split(height, 1), strict=True)
            in_threads(partial(_compute_band, weights, compute, block), bands)
    return outputs.reshape(*batch, rows, columns)


def _compute_band(
    weights: Weights, compute: Compute, block: int, band: tuple[torch.Tensor, torch.Tensor]
) -> None:
    left, target = band
    target[:] = product(left, weights, compute, packed_every=block)
