"""Layer, RMS, group and weight normalisation, and their gradients."""

import math
from typing import Any

import ttnn

from opvary import Meta, helper, kernel

from ._empty import if_empty
from ._movement import cast, reshaped, tiles
from ._normalizing import OptionalTensor, inverse_root, mean_and_rstd
from ._reducing import reduce


def _flatten_normalized(x: OptionalTensor, normalized: list[int]) -> OptionalTensor:
    """Merge the `normalized` dimensions into one, because ttnn normalises only the last."""
    if x is None:
        return None
    return reshaped(x, [*(list(x.shape)[: -len(normalized)] or [1]), math.prod(normalized)])


def _as_affine(x: OptionalTensor, normalized: list[int]) -> OptionalTensor:
    """Reshape a weight or bias for ttnn, which accepts a row-major one only in rows of 32."""
    x = _flatten_normalized(x, normalized)
    if x is None or x.layout == ttnn.TILE_LAYOUT:
        return x
    num_rows, remainder = divmod(math.prod(normalized), ttnn.TILE_SIZE)
    return tiles(x) if remainder else reshaped(x, [1, 1, num_rows, ttnn.TILE_SIZE])


@kernel("aten.native_layer_norm.default")
@if_empty(0, 0, math.nan)
def layer_norm(
    x: ttnn.Tensor,
    normalized: list[int],
    weight: OptionalTensor,
    bias: OptionalTensor,
    eps: float,
    *,
    meta: Meta,
    compute_config: Any,
) -> list[ttnn.Tensor]:
    x = _flatten_normalized(x, normalized)
    weight, bias = _as_affine(weight, normalized), _as_affine(bias, normalized)
    y = ttnn.layer_norm(x, epsilon=eps, weight=weight, bias=bias, compute_kernel_config=compute_config)
    results = (y, *mean_and_rstd(x, -1, eps, compute_config))
    return [reshaped(result, output.shape) for result, output in zip(results, meta.outputs, strict=True)]


@kernel("aten.rms_norm.default", "aten._fused_rms_norm.default")
@if_empty(math.nan)
def rms_norm(
    x: ttnn.Tensor,
    normalized: list[int],
    weight: OptionalTensor,
    eps: float | None,
    *,
    meta: Meta,
    compute_config: Any,
) -> list[ttnn.Tensor]:
    eps = 2.0**-23 if eps is None else eps  # torch's default is float32's epsilon
    x, weight = _flatten_normalized(x, normalized), _as_affine(weight, normalized)
    results = [ttnn.rms_norm(x, epsilon=eps, weight=weight, compute_kernel_config=compute_config)]
    if len(meta.outputs) > 1:
        with helper():
            results.append(inverse_root(reduce(ttnn.mean, ttnn.square(x), -1, True, compute_config), eps))
    return [reshaped(result, output.shape) for result, output in zip(results, meta.outputs, strict=True)]


@kernel("aten.native_layer_norm_backward.default")
@if_empty(0)
def layer_norm_backward(
    gradient: ttnn.Tensor,
    x: ttnn.Tensor,
    normalized: list[int],
    mean: ttnn.Tensor,
    rstd: ttnn.Tensor,
    weight: OptionalTensor,
    *_: Any,
    meta: Meta,
    device: Any,
    compute_config: Any,
) -> list[OptionalTensor]:
    width = math.prod(normalized)
    height = math.prod(x.shape) // width
    shapes = ([1, height, width], [1, width], [1, width])
    buffers = [
        None if output is None else ttnn.empty(shape, dtype=x.dtype, layout=ttnn.TILE_LAYOUT, device=device)
        for shape, output in zip(shapes, meta.outputs, strict=True)
    ]
    results = ttnn.moreh_layer_norm_backward(
        *(reshaped(tensor, shapes[0]) for tensor in (gradient, x)),
        *(cast(reshaped(tensor, [1, height]), x.dtype) for tensor in (mean, rstd)),
        1,
        gamma=None if weight is None else reshaped(weight, shapes[1]),
        **dict(zip(("input_grad", "gamma_grad", "beta_grad"), buffers, strict=True)),
        compute_kernel_config=compute_config,
    )
    return _reshape_outputs(results, meta)


def _reshape_outputs(results: list[OptionalTensor], meta: Meta) -> list[OptionalTensor]:
    """Reshape each result to its shape in `meta`, with None for outputs that were not requested."""
    pairs = zip(results, meta.outputs, strict=True)
    return [None if output is None else reshaped(result, output.shape) for result, output in pairs]


def _as_image(x: ttnn.Tensor) -> ttnn.Tensor:
    """Reshape [N, C, ...] to four dimensions."""
    batch, channels, *extent = x.shape
    return reshaped(x, [batch, channels, math.prod(extent[:-1]), math.prod(extent[-1:])])


def _as_row(x: OptionalTensor) -> OptionalTensor:
    """Reshape [C] to [1, 1, 1, C]."""
    return x if x is None else reshaped(x, [1, 1, 1, x.shape[0]])


@kernel("aten.native_group_norm.default")
@if_empty(0, 0, math.nan)
def group_norm(
    x: ttnn.Tensor, weight: OptionalTensor, bias: OptionalTensor, *_: Any, meta: Meta, compute_config: Any
) -> list[OptionalTensor]:
    """Compute group norm with `ttnn.moreh_group_norm`.

    Unlike `ttnn.group_norm`, it takes torch's dimension order and any size, and returns the statistics.
    """
    results = ttnn.moreh_group_norm(
        _as_image(x),
        meta.args["group"],
        meta.args["eps"],
        _as_row(weight),
        _as_row(bias),
        are_required_outputs=[True, True, True],
        compute_kernel_config=compute_config,
    )
    return _reshape_outputs(results, meta)


@kernel("aten.native_group_norm_backward.default")
@if_empty(0)
def group_norm_backward(
    gradient: ttnn.Tensor,
    x: ttnn.Tensor,
    mean: ttnn.Tensor,
    rstd: ttnn.Tensor,
    weight: OptionalTensor,
    *_: Any,
    meta: Meta,
    compute_config: Any,
) -> list[OptionalTensor]:
    results = ttnn.moreh_group_norm_backward(
        _as_image(gradient),
        _as_image(x),
        *(cast(reshaped(statistic, [1, 1, *statistic.shape]), x.dtype) for statistic in (mean, rstd)),
        meta.args["group"],
        are_required_outputs=[output is not None for output in meta.outputs],
        gamma=_as_row(weight),
        compute_kernel_config=compute_config,
    )
    return _reshape_outputs(results, meta)


@kernel("aten._weight_norm_interface.default")
def weight_norm(
    direction: ttnn.Tensor, length: ttnn.Tensor, dim: int, *, meta: Meta, compute_config: Any
) -> list[OptionalTensor]:
    rank = len(direction.shape)
    squares, others = ttnn.square(direction), [axis for axis in range(rank) if axis != dim % rank]
    norm = ttnn.sqrt(reduce(ttnn.sum, squares, others, True, compute_config) if others else squares)
    return _reshape_outputs(
        [ttnn.multiply(direction, ttnn.divide(reshaped(length, norm.shape), norm)), norm], meta
    )
