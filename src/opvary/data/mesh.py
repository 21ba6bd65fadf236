"""The shape of a mesh of chips, and how a tensor is placed on it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

MeshShape = tuple[int, ...]
# For each axis of the mesh, the tensor's dimension that is sharded along it, or None if it is replicated.
Placement = tuple[int | None, ...]
MAX_CHIPS = 32  # a Galaxy, the most that one host has
REPLICATE = "replicate"


def parse_mesh(text: str) -> MeshShape:
    """Return the shape that `1x2` stands for. Raises `ValueError`."""
    sizes = re.fullmatch(r"([0-9]{1,3})[xX×,]([0-9]{1,3})", text.strip())
    shape = tuple(map(int, sizes.groups())) if sizes else ()
    if not 1 < math.prod(shape) <= MAX_CHIPS:
        raise ValueError(f"{text!r} is not ROWSxCOLUMNS with 2 to {MAX_CHIPS} chips, as in 1x2")
    return shape


def mesh_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def placement_on(mesh: MeshShape, dims: Sequence[int | None], distribution: Sequence[int]) -> Placement:
    """Return the placement for ttnn's own, which has one of `dims` for each axis of `distribution`."""
    if tuple(distribution) != mesh or len(dims) != len(mesh):
        # ttnn treats the chips as one line, as `ShardTensorToMesh` does, which comes to the same on every axis.
        dims = [next((dim for dim in dims if dim is not None), None)] * len(mesh)
    return tuple(dim if size > 1 else None for dim, size in zip(dims, mesh, strict=True))


def coordinates_of(chip: int, shape: MeshShape) -> tuple[int, ...]:
    """Return a chip's position along each axis. Chips are numbered from 0, row by row."""
    return tuple(chip // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
