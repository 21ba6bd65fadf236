"""Index outputs, judged by the values that they point at: ties are common, and any winner is right."""

from __future__ import annotations

from typing import Any

import torch

from opvary.verdict.reference import Reference

_ALONG_A_DIM = ("argmax", "argmin", "max", "min", "kthvalue", "median", "cummax", "cummin")
_DISTINCT = ("sort", "argsort", "topk")
_POOLS = {"max_pool2d_with_indices": 2, "adaptive_max_pool2d": 2, "max_pool3d_with_indices": 3}


class BadIndices(Exception):
    pass


def holds_indices(reference: Reference, position: int) -> bool:
    if reference.stem not in (*_ALONG_A_DIM, *_DISTINCT, *_POOLS) or reference.call.args.get("stable"):
        return False
    return position == (0 if reference.stem.startswith("arg") else 1)


def pointed_at(reference: Reference, indices: torch.Tensor) -> torch.Tensor:
    """The input's values at these indices. Raises `BadIndices` for ones that no tie could give."""
    args, stem = reference.call.args, reference.stem
    source, dim, flat = args["self"], args.get("dim"), indices.long()
    if stem in _POOLS:
        source, dim, flat = source.flatten(-_POOLS[stem]), -1, flat.flatten(-_POOLS[stem])
    elif dim is None or source.ndim == 0:
        source, dim, flat = source.flatten(), 0, flat.flatten()
    elif flat.ndim < source.ndim:
        flat = flat.unsqueeze(dim)
    outside = (flat < 0) | (flat >= source.shape[dim])
    if outside.any():
        raise BadIndices(f"index {int(flat[outside][0])} is outside 0..{source.shape[dim] - 1}")
    if stem in _DISTINCT and (flat.sort(dim).values.diff(dim=dim) == 0).any():
        raise BadIndices("an index stands twice")
    if stem.startswith("max_pool"):
        narrow = torch.int32 if source.shape[dim] < 2**31 else torch.int64  # dividing is far faster
        _check_windows(args, indices.to(narrow), _POOLS[stem])
    return source.gather(dim, flat).reshape(indices.shape)


def _check_windows(args: dict[str, Any], indices: torch.Tensor, dims: int) -> None:
    stride = args["stride"] or args["kernel_size"]
    geometry = (args["kernel_size"], stride, args["padding"], args["dilation"])
    for dim in range(-1, -dims - 1, -1):
        size, step, padding, gap = ((sizes * dims)[dim] for sizes in geometry)
        places = torch.arange(indices.shape[dim], dtype=indices.dtype)
        starts = places.reshape(-1, *[1] * (-dim - 1)) * step - padding
        offsets = indices % args["self"].shape[dim] - starts
        if ((offsets < 0) | (offsets >= size * gap) | (offsets % gap != 0)).any():
            raise BadIndices("an index lies outside its pooling window")
        indices = indices // args["self"].shape[dim]
