"""Splitting a whole tensor into the shards of a mesh and joining them, as ttnn's mappers and composers do."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor

from opvary.data.mesh import MeshShape, Placement


def sharded(whole: Tensor, mesh: MeshShape, placement: Placement | None) -> Tensor | None:
    """Return a tensor's shards, stacked by chip, or None if it does not divide evenly."""
    shards = [whole]
    for size, dim in zip(mesh, placement or [None] * len(mesh), strict=True):
        if dim is None:
            shards = [shard for shard in shards for _ in range(size)]
        elif dim >= whole.ndim or shards[0].shape[dim] % size:
            return None
        else:
            shards = [part for shard in shards for part in shard.tensor_split(size, dim)]
    return torch.stack(shards)


def composed_like(stack: Tensor, mesh: MeshShape, example: Tensor, composed: Tensor) -> Tensor | None:
    """Join shards in the way that made `composed` from `example`. Return None if no concatenation did.

    ttnn's composers do not show their dimensions to Python.
    """
    for dims in product(*(range(stack.ndim - 1 if size > 1 else 1) for size in mesh)):
        shape = list(stack.shape[1:]) or [1]
        for size, dim in zip(mesh, dims, strict=True):
            shape[dim] *= size
        if tuple(shape) == composed.shape:
            joined = _joined(example, mesh, dims).to(composed.dtype)
            if torch.equal(joined.nan_to_num(), composed.nan_to_num()):
                return _joined(stack, mesh, dims)
    return None


def _joined(stack: Tensor, mesh: MeshShape, dims: tuple[int, ...]) -> Tensor:
    parts = list(stack)
    for size, dim in reversed(list(zip(mesh, dims, strict=True))):
        parts = [torch.cat(parts[start : start + size], dim) for start in range(0, len(parts), size)]
    return parts[0]
