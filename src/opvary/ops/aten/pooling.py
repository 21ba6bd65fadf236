"""Pooling and resampling of images."""

import math
from functools import partial

import torch

from opvary.data.tensor import Values
from opvary.ops.aten import saved
from opvary.ops.record import INSIDE_ONE, CustomProbe, Indices, ValueRule
from opvary.ops.table import aten


def _indices_in_plane(dims: int) -> dict[str, ValueRule]:
    return {"indices": lambda args, _: Values("uniform", (0, math.prod(args["self"].shape[-dims:])))}


aten("max_pool2d", "exact")
aten("max_pool2d_with_indices", "exact", indices=Indices(plane=2, windowed=True))
aten("max_pool3d_with_indices", "exact", indices=Indices(plane=3, windowed=True))
aten("adaptive_max_pool2d", "exact", indices=Indices(plane=2))
aten("max_pool2d_with_indices_backward adaptive_max_pool2d_backward", "compound", values=_indices_in_plane(2))
aten("max_pool3d_with_indices_backward", "compound", values=_indices_in_plane(3))

aten(
    "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d _adaptive_avg_pool2d _adaptive_avg_pool3d",
    "reduction",
)
aten("avg_pool2d_backward _adaptive_avg_pool2d_backward", "compound")

aten("upsample_nearest1d upsample_nearest2d upsample_nearest3d", "exact")
aten("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", "exact")
aten("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d", "compound")
aten("upsample_nearest2d_backward upsample_bilinear2d_backward", "compound")
aten("grid_sampler_2d grid_sampler_2d_backward", "compound", values={"grid": INSIDE_ONE})

aten("max_pool2d max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d", compares=True)
for _dims in (1, 2, 3):
    _names = f"avg_pool{_dims}d adaptive_avg_pool{_dims}d _adaptive_avg_pool{_dims}d"
    aten(_names, along=partial(lambda dims, _: range(-dims, 0), _dims))
aten("max_pool2d max_pool2d_with_indices adaptive_max_pool2d", along=lambda _: (-2, -1))
aten("max_pool3d_with_indices", along=lambda _: (-3, -2, -1))
aten(
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d grid_sampler_2d",
    linear=("self", "input"),
)
for _pool in ("max_pool2d_with_indices", "max_pool3d_with_indices"):
    aten(f"{_pool}_backward", related=partial(saved.pool_indices, getattr(torch.ops.aten, _pool)))
aten("adaptive_max_pool2d_backward", related=saved.adaptive_pool_indices)
_OUTSIDE = CustomProbe("points outside the image", lambda args: {"grid": args["grid"] * 2})
aten("grid_sampler_2d grid_sampler_2d_backward", custom_probes={"outside": _OUTSIDE})
