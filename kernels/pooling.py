"""Max and average pooling, and their gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import ttnn
from torch.nn import functional

from opvary import Decline, Meta, kernel

from ._copying import clone_aliased_results
from ._movement import (
    cast,
    channels_first,
    channels_last,
    constant,
    full_like,
    joined,
    per_axis,
    permuted,
    reshaped,
    rows,
    sliced,
    tiles,
)
from ._promotion import is_float
from ._resampling import resample, weight_matrix

Sizes = list[int]
Pooled = tuple[ttnn.Tensor, ttnn.Tensor]


def _pool(function: Any, x: ttnn.Tensor, **arguments: Any) -> Any:
    """Call a ttnn pooling function, which takes its input as [1, 1, N * H * W, C]."""
    if not is_float(x.dtype):  # ttnn takes int32, but returns bfloat16
        raise Decline("ttnn has no pooling of integers")
    image = channels_last(x)
    batch, height, width, channels = image.shape
    pixels = reshaped(image, (1, 1, batch * height * width, channels))
    return function(pixels, batch_size=batch, input_h=height, input_w=width, channels=channels, **arguments)


def _window_kwargs(window: Sizes, stride: Sizes, padding: Sizes, axes: int = 2) -> dict[str, Sizes]:
    """Return ttnn's window arguments. As in torch, an empty stride means the window's size."""
    given = {"kernel_size": window, "stride": stride or window, "padding": padding}
    return {name: per_axis(sizes, axes) for name, sizes in given.items()}


def _max_pool(x: ttnn.Tensor, geometry: Sequence[Any], **arguments: Any) -> Any:
    """Call `ttnn.max_pool2d`. `geometry` is (window, stride, padding, dilation, ceil_mode)."""
    window, stride, padding, dilation, ceil_mode = geometry
    arguments |= _window_kwargs(window, stride, padding)
    return _pool(ttnn.max_pool2d, x, dilation=per_axis(dilation, 2), ceil_mode=ceil_mode, **arguments)


def _max_pool_with_indices(x: ttnn.Tensor, geometry: Sequence[Any], shape: Sizes) -> Pooled:
    values, indices = _max_pool(x, geometry, return_indices=True)
    return channels_first(values, shape), cast(channels_first(indices, shape), ttnn.int32)


@kernel("aten.max_pool2d.default", layout="row_major")
def max_pool2d(x: ttnn.Tensor, *geometry: Any, meta: Meta) -> ttnn.Tensor:
    return channels_first(_max_pool(x, geometry), meta.shape)


@kernel("aten.max_pool2d_with_indices.default", layout="row_major")
def max_pool2d_with_indices(x: ttnn.Tensor, *geometry: Any, meta: Meta) -> Pooled:
    return _max_pool_with_indices(x, geometry, meta.shape)


@kernel("aten.adaptive_max_pool2d.default", layout="row_major")
def adaptive_max_pool2d(x: ttnn.Tensor, size: Sizes, *, meta: Meta) -> Pooled:
    window, remainders = zip(*map(divmod, list(x.shape)[-2:], meta.shape[-2:]), strict=True)
    if any(remainders):
        raise Decline("ttnn gives indices only for windows of one size")
    return _max_pool_with_indices(x, (window, window, [0], [1], False), meta.shape)


@kernel("aten.max_pool3d_with_indices.default", layout="row_major")
def max_pool3d_with_indices(
    x: ttnn.Tensor,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    *,
    meta: Meta,
) -> Pooled:
    """Pool each depth plane in 2-D, then take the maximum over the planes of each window."""
    geometry = [per_axis(sizes, 3) for sizes in (window, stride or window, padding, dilation)]
    size, step, margin, gap = (sizes[0] for sizes in geometry)  # along the depth
    plane_geometry = [sizes[1:] for sizes in geometry]
    batch, channels, depth, height, width = [1, *x.shape][-5:]
    new_depth, *plane = meta.shape[-3:]
    planes = permuted(reshaped(rows(x), (batch, channels, depth, height, width)), (0, 2, 1, 3, 4))
    pooled = _max_pool(
        reshaped(planes, (batch * depth, channels, height, width)),
        (*plane_geometry, ceil_mode),
        return_indices=True,
    )

    def split_planes(tensor: ttnn.Tensor) -> ttnn.Tensor:
        tensor = sliced(rows(ttnn.to_memory_config(tensor, ttnn.DRAM_MEMORY_CONFIG)), -1, 0, channels)
        return tiles(reshaped(tensor, (batch, depth, math.prod(plane), channels)))

    values, indices = map(split_planes, pooled)
    starts = torch.arange(depth).reshape(1, depth, 1, 1) * height * width
    indices = ttnn.add(cast(indices, ttnn.int32), constant(starts, ttnn.int32, x, ttnn.TILE_LAYOUT))
    windows = [
        [level for level in range(start, start + size * gap, gap) if 0 <= level < depth]
        for start in range(-margin, new_depth * step - margin, step)
    ]
    pairs = [_max_over_planes(values, indices, levels) for levels in windows]
    stacks = (rows(joined(parts, 1)) for parts in zip(*pairs, strict=True))
    values, indices = (reshaped(permuted(stack, (0, 3, 1, 2)), meta.shape) for stack in stacks)
    return values, indices


def _max_over_planes(values: ttnn.Tensor, indices: ttnn.Tensor, levels: Sizes) -> Pooled:
    """Return the elementwise maximum of the depth planes in `levels`, and its indices."""
    best, best_index = (sliced(tensor, 1, levels[0], levels[0] + 1) for tensor in (values, indices))
    for level in levels[1:]:
        other, other_index = (sliced(tensor, 1, level, level + 1) for tensor in (values, indices))
        is_larger = ttnn.gt(other, best)
        best, best_index = (
            ttnn.where(is_larger, other, best),
            ttnn.where(cast(is_larger, ttnn.int32), other_index, best_index),
        )
    return best, best_index


def _scatter_into_planes(
    scatter: Any, values: ttnn.Tensor, indices: ttnn.Tensor, shape: Sizes, axes: int
) -> ttnn.Tensor:
    """Scatter `values` into zeros of `shape`, at flat `indices` into the last `axes` dimensions."""
    planes = math.prod(shape[:-axes])
    values, indices = (
        reshaped(rows(tensor), (planes, math.prod(tensor.shape) // planes)) for tensor in (values, indices)
    )
    return reshaped(
        scatter(full_like(values, (planes, math.prod(shape[-axes:])), 0), -1, indices, values), shape
    )


@kernel(
    "aten.max_pool2d_with_indices_backward.default",
    "aten.max_pool3d_with_indices_backward.default",
    "aten.adaptive_max_pool2d_backward.default",
    layout="row_major",
)
def max_pool_backward(grad: ttnn.Tensor, *rest: Any, meta: Meta) -> ttnn.Tensor:
    return _scatter_into_planes(ttnn.scatter_add, grad, rest[-1], meta.shape, 3 if "3d" in meta.op else 2)


@kernel("aten.max_unpool2d.default", layout="row_major")
def max_unpool2d(x: ttnn.Tensor, indices: ttnn.Tensor, size: Sizes, *, meta: Meta) -> ttnn.Tensor:
    return _scatter_into_planes(ttnn.scatter, x, indices, meta.shape, 2)


@kernel("aten.avg_pool2d.default", "aten.avg_pool1d.default", layout="row_major")
def avg_pool(
    x: ttnn.Tensor,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
    *,
    compute_config: Any,
    meta: Meta,
) -> ttnn.Tensor:
    shape = meta.shape
    if "1d" in meta.op:
        x, shape = reshaped(x, _one_row(x.shape)), _one_row(shape)
        window, stride, padding = [1, *window], [1, *(stride or window)], [0, *padding]
    pooled = _pool(
        ttnn.avg_pool2d,
        x,
        **_window_kwargs(window, stride, padding),
        ceil_mode=ceil_mode,
        count_include_pad=count_padding,
        divisor_override=divisor,
        compute_kernel_config=compute_config,
    )
    return reshaped(channels_first(pooled, shape), meta.shape)


@kernel("aten._adaptive_avg_pool2d.default", "aten.adaptive_avg_pool1d.default", layout="row_major")
def adaptive_avg_pool(x: ttnn.Tensor, size: Sizes, *, compute_config: Any, meta: Meta) -> ttnn.Tensor:
    shape = meta.shape
    if "1d" in meta.op:
        x, shape = reshaped(x, _one_row(x.shape)), _one_row(shape)
    pooled = _pool(ttnn.adaptive_avg_pool2d, x, output_size=shape[-2:], compute_kernel_config=compute_config)
    return reshaped(channels_first(pooled, shape), meta.shape)


def _one_row(shape: Sequence[int]) -> Sizes:
    """Insert a height of 1 before the last dimension."""
    *outer, width = shape
    return [*outer, 1, width]


def _average_weights(shape: Sequence[int], axes: int, geometry: Sequence[Any]) -> list[torch.Tensor]:
    """Return the matrices that average-pool each of the last `axes` dimensions."""
    window, stride, padding, ceil_mode, count_padding, divisor = geometry
    weights: list[torch.Tensor] = []
    for size, taps, step, margin in zip(
        list(shape)[-axes:], *_window_kwargs(window, stride, padding, axes).values(), strict=True
    ):
        edges = {"ceil_mode": ceil_mode, "count_include_pad": count_padding}
        matrix = weight_matrix(
            partial(functional.avg_pool1d, kernel_size=taps, stride=step, padding=margin, **edges), size
        )
        if divisor:  # sum along every axis, and divide only along the first
            matrix = (matrix != 0) / (1 if weights else divisor)
        weights.append(matrix)
    return weights


def _adaptive_weights(old: Sequence[int], new: Sequence[int], axes: int) -> list[torch.Tensor]:
    """Return the matrices that adaptively average-pool the last `axes` sizes from `old` to `new`."""
    sizes = zip(list(old)[-axes:], list(new)[-axes:], strict=True)
    return [
        weight_matrix(partial(functional.adaptive_avg_pool1d, output_size=after), before)
        for before, after in sizes
    ]


@kernel("aten.avg_pool3d.default")
@clone_aliased_results
def avg_pool3d(x: ttnn.Tensor, *geometry: Any) -> ttnn.Tensor:
    return resample(x, _average_weights(x.shape, 3, geometry))


@kernel("aten._adaptive_avg_pool3d.default")
@clone_aliased_results
def adaptive_avg_pool3d(x: ttnn.Tensor, size: Sizes, *, meta: Meta) -> ttnn.Tensor:
    return resample(x, _adaptive_weights(x.shape, meta.shape, 3))


@kernel("aten.avg_pool2d_backward.default")
@clone_aliased_results
def avg_pool2d_backward(grad: ttnn.Tensor, x: ttnn.Tensor, *geometry: Any) -> ttnn.Tensor:
    return resample(grad, [matrix.T for matrix in _average_weights(x.shape, 2, geometry)])


@kernel("aten._adaptive_avg_pool2d_backward.default")
@clone_aliased_results
def adaptive_avg_pool2d_backward(grad: ttnn.Tensor, x: ttnn.Tensor) -> ttnn.Tensor:
    return resample(grad, [matrix.T for matrix in _adaptive_weights(x.shape, grad.shape, 2)])
