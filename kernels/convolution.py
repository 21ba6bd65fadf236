"""Convolution in every form, and its gradients."""

import math
from dataclasses import replace
from typing import Any

import ttnn

from opvary import Meta, kernel

from ._convolving import Geometry, channels_last, convolve
from ._empty import if_empty
from ._movement import empty_result, is_empty, joined, padded, permuted, reshaped, rows, sliced, tiles
from ._promotion import require_floats
from ._reducing import reduce


# ttnn reorders the weights itself, and does so on the host.
@kernel("aten.convolution.default", layout={"input": "row_major", "weight": "host", "bias": "host"})
def convolution(
    x: ttnn.Tensor, weight: ttnn.Tensor, bias: ttnn.Tensor | None, *_: Any, meta: Meta, compute_config: Any
) -> ttnn.Tensor:
    if is_empty(meta.shape):
        return empty_result(x, meta.shape)
    require_floats(meta, "convolution")
    return convolve(x, weight, bias, Geometry.from_args(meta.args), meta.shape, compute_config)


@kernel(
    "aten.convolution_backward.default",
    layout={"grad_output": "row_major", "input": "row_major", "weight": "host"},
)
@if_empty(0)
def convolution_backward(
    gradient: ttnn.Tensor, x: ttnn.Tensor, weight: ttnn.Tensor, *_: Any, meta: Meta, compute_config: Any
) -> list[ttnn.Tensor | None]:
    geometry = Geometry.from_args(meta.args)
    results: list[ttnn.Tensor | None] = [None, None, None]
    wants_input, wants_weight, wants_bias = (output is not None for output in meta.outputs)
    if wants_input:
        results[0] = _input_gradient(gradient, weight, list(x.shape), geometry, compute_config)
    gradient = channels_last(gradient)
    if wants_weight:
        x = channels_last(x)
        image, factors = (gradient, x) if geometry.transposed else (x, gradient)
        results[1] = _weight_gradient(image, factors, list(weight.shape), geometry, compute_config)
    if wants_bias:
        results[2] = reduce(ttnn.sum, tiles(_as_rows(gradient)), 0, False, compute_config)
    return results


def _input_gradient(
    gradient: ttnn.Tensor, weight: ttnn.Tensor, shape: list[int], geometry: Geometry, config: Any
) -> ttnn.Tensor:
    """Compute the input's gradient, of `shape`, with the convolution that runs the other way."""
    if geometry.transposed:
        # An output padding of a stride or more gives positions that no element of the input belongs to.
        extra = [size // step for size, step in zip(geometry.output_padding, geometry.stride, strict=True)]
        extent = [size + more for size, more in zip(shape[2:], extra, strict=True)]
        result = convolve(
            gradient, weight, None, replace(geometry, transposed=False), [*shape[:2], *extent], config
        )
        return padded(result, [(0, -more) for more in extra])
    sizes = (list(tensor.shape)[2:] for tensor in (gradient, weight))
    axes = zip(shape[2:], *sizes, geometry.stride, geometry.padding, geometry.dilation, strict=True)
    output_padding = [
        size + 2 * padding - (out - 1) * stride - dilation * (kernel_size - 1) - 1
        for size, out, kernel_size, stride, padding, dilation in axes
    ]
    backward = replace(geometry, transposed=True, output_padding=output_padding)
    return convolve(gradient, weight, None, backward, shape, config)


def _as_rows(x: ttnn.Tensor) -> ttnn.Tensor:
    """Flatten a channels-last tensor to [positions, channels]."""
    *outer, channels = x.shape
    return reshaped(x, [math.prod(outer), channels])


def _windows(image: ttnn.Tensor, extent: list[int], window: list[int], geometry: Geometry) -> ttnn.Tensor:
    """Return the input under each kernel element at every output position, stacked along dimension 0."""
    if any(geometry.padding):
        image = ttnn.pad(image, [(0, 0), *((padding, padding) for padding in geometry.padding), (0, 0)], 0.0)
    for axis in reversed(range(len(window))):
        stride, dilation = geometry.stride[axis], geometry.dilation[axis]
        span = (extent[axis] - 1) * stride + 1
        image = joined(
            [
                sliced(image, axis + 1, tap * dilation, tap * dilation + span, stride)
                for tap in range(window[axis])
            ],
            0,
        )
    return image


def _weight_gradient(
    image: ttnn.Tensor, factors: ttnn.Tensor, shape: list[int], geometry: Geometry, config: Any
) -> ttnn.Tensor:
    """Compute the weight's gradient, for which ttnn has no op.

    It is the product of the windows of `image` with `factors`, summed over all positions.
    """
    outer, inner, *window = shape
    groups, taps, positions = geometry.groups, math.prod(window), math.prod(list(factors.shape)[:-1])
    windows = _windows(image, list(factors.shape)[1:-1], window, geometry)
    if inner == 1 and outer == groups:  # depthwise: a matrix product would be almost all padding
        windows, factors = (
            tiles(reshaped(tensor, [batch, positions, groups]))
            for tensor, batch in ((windows, taps), (factors, 1))
        )
        sums = reduce(ttnn.sum, ttnn.multiply(windows, factors), 1, False, config)
        return reshaped(permuted(sums, (1, 0)), shape)
    windows = permuted(reshaped(windows, [taps, positions, groups, inner]), (2, 1, 0, 3))
    factors = permuted(reshaped(factors, [positions, groups, outer // groups]), (1, 0, 2))
    sums = ttnn.matmul(
        tiles(factors),
        tiles(reshaped(windows, [groups, positions, taps * inner])),
        transpose_a=True,
        compute_kernel_config=config,
    )
    return reshaped(permuted(reshaped(rows(sums), [outer, taps, inner]), (0, 2, 1)), shape)
