"""Max and average pooling, and their gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import ttnn
from torch.nn import functional

from opvary import Decline, Meta, kernel

from ._copying import copying
from ._movement import (
    cast,
    channels_first,
    channels_last,
    constant,
    filled,
    joined,
    per_axis,
    permuted,
    reshaped,
    rows,
    sliced,
    tiles,
)
from ._resampling import mixed, weights_of

Sizes = list[int]
Pooled = tuple[ttnn.Tensor, ttnn.Tensor]


def _pool(function: Any, x: ttnn.Tensor, **arguments: Any) -> Any:
    """Call one of ttnn's pools, which take a column of pixels."""
    image = channels_last(x)
    batch, height, width, channels = image.shape
    pixels = reshaped(image, (1, 1, batch * height * width, channels))
    return function(pixels, batch_size=batch, input_h=height, input_w=width, channels=channels, **arguments)


def _window(window: Sizes, stride: Sizes, padding: Sizes, axes: int = 2) -> dict[str, Sizes]:
    given = {"kernel_size": window, "stride": stride or window, "padding": padding}
    return {name: per_axis(sizes, axes) for name, sizes in given.items()}


def _max_pool(x: ttnn.Tensor, geometry: Sequence[Any], **arguments: Any) -> Any:
    window, stride, padding, dilation, ceil_mode = geometry
    arguments |= _window(window, stride, padding)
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
    window, rests = zip(*map(divmod, list(x.shape)[-2:], meta.shape[-2:]), strict=True)
    if any(rests):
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
    """ttnn pools each plane; then the planes of a window are compared."""
    geometry = [per_axis(sizes, 3) for sizes in (window, stride or window, padding, dilation)]
    (size, step, margin, gap), flat = (sizes[0] for sizes in geometry), [sizes[1:] for sizes in geometry]
    batch, channels, depth, height, width = [1, *x.shape][-5:]
    new_depth, *plane = meta.shape[-3:]
    planes = permuted(reshaped(rows(x), (batch, channels, depth, height, width)), (0, 2, 1, 3, 4))
    found = _max_pool(
        reshaped(planes, (batch * depth, channels, height, width)), (*flat, ceil_mode), return_indices=True
    )
    values, indices = (
        tiles(
            reshaped(
                sliced(rows(ttnn.to_memory_config(it, ttnn.DRAM_MEMORY_CONFIG)), -1, 0, channels),
                (batch, depth, math.prod(plane), channels),
            )
        )
        for it in found
    )
    starts = torch.arange(depth).reshape(1, depth, 1, 1) * height * width
    indices = ttnn.add(cast(indices, ttnn.int32), constant(starts, ttnn.int32, x, ttnn.TILE_LAYOUT))
    windows = [
        [place for place in range(start, start + size * gap, gap) if 0 <= place < depth]
        for start in range(-margin, new_depth * step - margin, step)
    ]
    pairs = [_largest(values, indices, places) for places in windows]
    stacks = (rows(joined(parts, 1)) for parts in zip(*pairs, strict=True))
    values, indices = (reshaped(permuted(it, (0, 3, 1, 2)), meta.shape) for it in stacks)
    return values, indices


def _largest(values: ttnn.Tensor, indices: ttnn.Tensor, places: Sizes) -> Pooled:
    """Among these planes."""
    best, at = (sliced(it, 1, places[0], places[0] + 1) for it in (values, indices))
    for place in places[1:]:
        other, other_at = (sliced(it, 1, place, place + 1) for it in (values, indices))
        wins = ttnn.gt(other, best)
        best, at = ttnn.where(wins, other, best), ttnn.where(cast(wins, ttnn.int32), other_at, at)
    return best, at


def _into_planes(
    scatter: Any, values: ttnn.Tensor, indices: ttnn.Tensor, shape: Sizes, axes: int
) -> ttnn.Tensor:
    planes = math.prod(shape[:-axes])
    values, indices = (
        reshaped(rows(it), (planes, math.prod(it.shape) // planes)) for it in (values, indices)
    )
    return reshaped(
        scatter(filled(values, (planes, math.prod(shape[-axes:])), 0), -1, indices, values), shape
    )


@kernel(
    "aten.max_pool2d_with_indices_backward.default",
    "aten.max_pool3d_with_indices_backward.default",
    "aten.adaptive_max_pool2d_backward.default",
    layout="row_major",
)
def max_pool_backward(grad: ttnn.Tensor, *rest: Any, meta: Meta) -> ttnn.Tensor:
    return _into_planes(ttnn.scatter_add, grad, rest[-1], meta.shape, 3 if "3d" in meta.op else 2)


@kernel("aten.max_unpool2d.default", layout="row_major")
def max_unpool2d(x: ttnn.Tensor, indices: ttnn.Tensor, size: Sizes, *, meta: Meta) -> ttnn.Tensor:
    return _into_planes(ttnn.scatter, x, indices, meta.shape, 2)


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
        **_window(window, stride, padding),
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
    *outer, width = shape
    return [*outer, 1, width]


def _average_weights(shape: Sequence[int], axes: int, geometry: Sequence[Any]) -> list[torch.Tensor]:
    window, stride, padding, ceil_mode, count_padding, divisor = geometry
    weights: list[torch.Tensor] = []
    for size, taps, step, margin in zip(
        list(shape)[-axes:], *_window(window, stride, padding, axes).values(), strict=True
    ):
        edges = {"ceil_mode": ceil_mode, "count_include_pad": count_padding}
        matrix = weights_of(
            partial(functional.avg_pool1d, kernel_size=taps, stride=step, padding=margin, **edges), size
        )
        weights.append((matrix != 0) / (1 if weights else divisor) if divisor else matrix)
    return weights


def _adaptive_weights(old: Sequence[int], new: Sequence[int], axes: int) -> list[torch.Tensor]:
    sizes = zip(list(old)[-axes:], list(new)[-axes:], strict=True)
    return [
        weights_of(partial(functional.adaptive_avg_pool1d, output_size=after), before)
        for before, after in sizes
    ]


@kernel("aten.avg_pool3d.default")
@copying
def avg_pool3d(x: ttnn.Tensor, *geometry: Any) -> ttnn.Tensor:
    return mixed(x, _average_weights(x.shape, 3, geometry))


@kernel("aten._adaptive_avg_pool3d.default")
@copying
def adaptive_avg_pool3d(x: ttnn.Tensor, size: Sizes, *, meta: Meta) -> ttnn.Tensor:
    return mixed(x, _adaptive_weights(x.shape, meta.shape, 3))


@kernel("aten.avg_pool2d_backward.default")
@copying
def avg_pool2d_backward(grad: ttnn.Tensor, x: ttnn.Tensor, *geometry: Any) -> ttnn.Tensor:
    return mixed(grad, [matrix.T for matrix in _average_weights(x.shape, 2, geometry)])


@kernel("aten._adaptive_avg_pool2d_backward.default")
@copying
def adaptive_avg_pool2d_backward(grad: ttnn.Tensor, x: ttnn.Tensor) -> ttnn.Tensor:
    return mixed(grad, [matrix.T for matrix in _adaptive_weights(x.shape, grad.shape, 2)])
