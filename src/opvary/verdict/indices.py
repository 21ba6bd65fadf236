"""Index outputs, judged by the values that they point at: ties are common, and most ops let any of them win."""

from __future__ import annotations

from typing import Any

import torch

from opvary.data.reason import Reason, make_reason
from opvary.ops.record import Indices
from opvary.verdict.reference import Reference


class BadIndices(Exception):
    """Raised for indices that are wrong however ties are broken."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(str(reason))
        self.reason = reason


def holds_indices(reference: Reference, position: int) -> bool:
    """Return whether an output is judged by the values that it indexes.

    A stable sort has only one right answer, so its indices are compared directly.
    """
    indices = reference.record.indices
    return indices is not None and indices.output == position and not reference.call.args.get("stable")


def dim_of(indices: Indices, args: dict[str, Any]) -> int | None:
    return indices.dim if isinstance(indices.dim, int) else args.get(indices.dim)


def values_at_indices(reference: Reference, indices: torch.Tensor) -> torch.Tensor:
    """Return the input's values at these indices. Raise `BadIndices` for ones that no tie could give."""
    args, rule = reference.call.args, reference.record.indices
    assert rule is not None
    source, dim, flat = args[rule.source], dim_of(rule, args), indices.long()
    if rule.plane:
        source, dim, flat = source.flatten(-rule.plane), -1, flat.flatten(-rule.plane)
    elif dim is None or source.ndim == 0:
        source, dim, flat = source.flatten(), 0, flat.flatten()
    elif flat.ndim < source.ndim:
        flat = flat.unsqueeze(dim)
    outside = (flat < 0) | (flat >= source.shape[dim])
    if outside.any():
        raise BadIndices(make_reason("index_outside", got=int(flat[outside][0]), last=source.shape[dim] - 1))
    if rule.distinct and (flat.sort(dim).values.diff(dim=dim) == 0).any():
        raise BadIndices(make_reason("index_twice"))
    if rule.windowed:
        narrow = torch.int32 if source.shape[dim] < 2**31 else torch.int64  # dividing is far faster
        _check_windows(args, indices.to(narrow), rule.plane)
    return source.gather(dim, flat).reshape(indices.shape)


def _check_windows(args: dict[str, Any], indices: torch.Tensor, dims: int) -> None:
    """Raise `BadIndices` if an index lies outside its own pooling window."""
    stride = args["stride"] or args["kernel_size"]
    geometry = (args["kernel_size"], stride, args["padding"], args["dilation"])
    for dim in range(-1, -dims - 1, -1):
        size, step, padding, gap = ((sizes * dims)[dim] for sizes in geometry)
        places = torch.arange(indices.shape[dim], dtype=indices.dtype)
        starts = places.reshape(-1, *[1] * (-dim - 1)) * step - padding
        offsets = indices % args["self"].shape[dim] - starts
        if ((offsets < 0) | (offsets >= size * gap) | (offsets % gap != 0)).any():
            raise BadIndices(make_reason("index_outside_window"))
        indices = indices // args["self"].shape[dim]
