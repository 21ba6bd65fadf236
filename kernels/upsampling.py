"""Resizing and resampling images."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import ttnn

from opvary import Decline, Meta, kernel

from ._copying import clone_aliased_results
from ._indexing import move_pixels
from ._movement import channels_first, channels_last, rows
from ._resampling import resample, weight_matrix

Scales = Sequence[float | None]
# The number of axes of each op.
_NEAREST = {"upsample_nearest1d": 1, "upsample_nearest2d": 2, "_upsample_nearest_exact2d": 2}
_SMOOTH = {"upsample_linear1d": 1, "upsample_bilinear2d": 2, "upsample_bicubic2d": 2}
_GRID_MODES = ("bilinear", "nearest")


def _integer_factors(x: ttnn.Tensor, meta: Meta, scales: Scales) -> list[int] | None:
    """Return the scale factors for `ttnn.upsample`, or None unless an image grows by whole factors."""
    if len(x.shape) != 4:
        return None
    factors = [new / old for old, new in zip(list(x.shape)[2:], meta.shape[2:], strict=True)]
    fits = all(
        factor.is_integer() and scale in (None, factor) for factor, scale in zip(factors, scales, strict=True)
    )
    return [int(factor) for factor in factors] if fits and max(factors) > 1 else None


def _weights(
    name: str, old: Sequence[int], new: Sequence[int], scales: Scales, *align_corners: bool
) -> list[Any]:
    """Return the matrix by which the ATen op `name` resizes each spatial axis from `old` to `new`."""
    op = getattr(torch.ops.aten, name).default

    def along(line: torch.Tensor, size: int, scale: float | None) -> torch.Tensor:
        ones = [1] * (len(scales) - 1)
        image = line.reshape(*line.shape[:2], *ones, -1)
        return op(image, [*ones, size], *align_corners, *[None] * len(ones), scale).flatten(2)

    axes = zip(list(old)[2:], list(new)[2:], scales, strict=True)
    return [weight_matrix(partial(along, size=size, scale=scale), before) for before, size, scale in axes]


def _register_nearest(name: str, axes: int) -> None:
    """Register the kernels of a nearest-neighbour upsampling op."""

    @kernel(f"aten.{name}.default", layout="row_major")
    @clone_aliased_results
    def nearest(x: ttnn.Tensor, size: Any, *scales: float | None, meta: Meta) -> ttnn.Tensor:
        if factors := _integer_factors(x, meta, scales):
            return channels_first(ttnn.upsample(channels_last(x, 1), factors), meta.shape)
        sources = _weights(name, x.shape, meta.shape, scales)
        return move_pixels(x, axes, partial(_select_sources, [matrix.argmax(0) for matrix in sources]))

    @kernel(f"aten.{name}.vec", layout="row_major")
    def nearest_vec(x: ttnn.Tensor, size: Any, scales: Scales | None, *, meta: Meta) -> ttnn.Tensor:
        return nearest(x, size, *(scales or [None] * axes), meta=meta)


def _select_sources(sources: list[torch.Tensor], image: torch.Tensor) -> torch.Tensor:
    """Index each spatial axis of `image` by its positions in `sources`."""
    for axis, positions in enumerate(sources, 2):
        image = image.index_select(axis, positions)
    return image


def _register_smooth(name: str, axes: int) -> None:
    """Register the kernels of a linear or cubic upsampling op."""

    @kernel(f"aten.{name}.default")
    @clone_aliased_results
    def smooth(
        x: ttnn.Tensor, size: Any, align_corners: bool, *scales: float | None, meta: Meta
    ) -> ttnn.Tensor:
        factors = _integer_factors(x, meta, scales)
        if name == "upsample_bilinear2d" and factors and not align_corners and x.dtype == ttnn.bfloat16:
            image = ttnn.upsample(channels_last(x), factors, mode="bilinear")
            return channels_first(image, meta.shape)
        return resample(x, _weights(name, x.shape, meta.shape, scales, align_corners))

    @kernel(f"aten.{name}.vec")
    def smooth_vec(
        x: ttnn.Tensor, size: Any, align_corners: bool, scales: Scales | None, *, meta: Meta
    ) -> ttnn.Tensor:
        return smooth(x, size, align_corners, *(scales or [None] * axes), meta=meta)


def _register_backward(name: str, axes: int) -> None:
    """Register the kernel for the gradient of an upsampling op."""

    @kernel(f"aten.{name}_backward.default")
    @clone_aliased_results
    def backward(grad: ttnn.Tensor, size: list[int], input_shape: list[int], *rest: Any) -> ttnn.Tensor:
        weights = _weights(name, input_shape, grad.shape, rest[-axes:], *rest[:-axes])
        return resample(grad, [matrix.T for matrix in weights])


for _family, _register in ((_NEAREST, _register_nearest), (_SMOOTH, _register_smooth)):
    for _name, _axes in _family.items():
        _register(_name, _axes)
for _name in ("upsample_nearest2d", "upsample_bilinear2d"):
    _register_backward(_name, 2)


@kernel("aten.grid_sampler_2d.default", layout="row_major")
def grid_sample(
    x: ttnn.Tensor, grid: ttnn.Tensor, mode: int, padding: int, align_corners: bool, *, meta: Meta
) -> ttnn.Tensor:
    if padding or mode >= len(_GRID_MODES):
        raise Decline("ttnn.grid_sample pads only with zeros, and has no bicubic mode")
    image = ttnn.grid_sample(
        channels_last(x), rows(grid), mode=_GRID_MODES[mode], align_corners=align_corners
    )
    return channels_first(image, meta.shape)
