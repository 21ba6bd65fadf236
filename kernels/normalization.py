"""Layer, RMS, group and weight normalisation, and their gradients."""

import math
from typing import Any

import ttnn

from opvary import Meta, helper, kernel

from ._movement import cast, reshaped, tiles
from ._normalizing import Optional, inverse_root, statistics
from ._reducing import reduce


def _flattened(x: Optional, normalized: list[int]) -> Optional:
    """ttnn normalises the last dimension alone."""
    return (
        x if x is None else reshaped(x, [*(list(x.shape)[: -len(normalized)] or [1]), math.prod(normalized)])
    )


def _as_affine(x: Optional, normalized: list[int]) -> Optional:
    """ttnn reads a row-major weight or bias in rows of 32, and no other row-major one."""
    x = _flattened(x, normalized)
    if x is None or x.layout == ttnn.TILE_LAYOUT:
        return x
    lines, rest = divmod(math.prod(normalized), ttnn.TILE_SIZE)
    return tiles(x) if rest else reshaped(x, [1, 1, lines, ttnn.TILE_SIZE])


@kernel("aten.native_layer_norm.default")
def layer_norm(
    x: ttnn.Tensor,
    normalized: list[int],
    weight: Optional,
    bias: Optional,
    eps: float,
    *,
    meta: Meta,
    compute_config: Any,
) -> list[ttnn.Tensor]:
    x, weight, bias = _flattened(x, normalized), *(_as_affine(it, normalized) for it in (weight, bias))
    y = ttnn.layer_norm(x, epsilon=eps, weight=weight, bias=bias, compute_kernel_config=compute_config)
    results = (y, *statistics(x, -1, eps, compute_config))
    return [reshaped(result, output.shape) for result, output in zip(results, meta.outputs, strict=True)]


@kernel("aten.rms_norm.default", "aten._fused_rms_norm.default")
def rms_norm(
    x: ttnn.Tensor,
    normalized: list[int],
    weight: Optional,
    eps: float | None,
    *,
    meta: Meta,
    compute_config: Any,
) -> list[ttnn.Tensor]:
    eps = 2.0**-23 if eps is None else eps  # float32's, in which torch computes it
    x, weight = _flattened(x, normalized), _as_affine(weight, normalized)
    results = [ttnn.rms_norm(x, epsilon=eps, weight=weight, compute_kernel_config=compute_config)]
    if len(meta.outputs) > 1:
        with helper():
            results.append(inverse_root(reduce(ttnn.mean, ttnn.square(x), -1, True, compute_config), eps))
    return [reshaped(result, output.shape) for result, output in zip(results, meta.outputs, strict=True)]


@kernel("aten.native_layer_norm_backward.default")
def layer_norm_backward(
    gradient: ttnn.Tensor,
    x: ttnn.Tensor,
    normalized: list[int],
    mean: ttnn.Tensor,
    rstd: ttnn.Tensor,
    weight: Optional,
    *_: Any,
    meta: Meta,
    device: Any,
    compute_config: Any,
) -> list[Optional]:
    width = math.prod(normalized)
    height = math.prod(x.shape) // width
    shapes = ([1, height, width], [1, width], [1, width])
    places = [
        None if output is None else ttnn.empty(shape, dtype=x.dtype, layout=ttnn.TILE_LAYOUT, device=device)
        for shape, output in zip(shapes, meta.outputs, strict=True)
    ]
    results = ttnn.moreh_layer_norm_backward(
        *(reshaped(it, shapes[0]) for it in (gradient, x)),
        *(cast(reshaped(it, [1, height]), x.dtype) for it in (mean, rstd)),
        1,
        gamma=None if weight is None else reshaped(weight, shapes[1]),
        **dict(zip(("input_grad", "gamma_grad", "beta_grad"), places, strict=True)),
        compute_kernel_config=compute_config,
    )
    return _as_declared(results, meta)


def _as_declared(results: list[Optional], meta: Meta) -> list[Optional]:
    pairs = zip(results, meta.outputs, strict=True)
    return [None if output is None else reshaped(result, output.shape) for result, output in pairs]


def _as_image(x: ttnn.Tensor) -> ttnn.Tensor:
    batch, channels, *extent = x.shape
    return reshaped(x, [batch, channels, math.prod(extent[:-1]), math.prod(extent[-1:])])


def _as_row(x: Optional) -> Optional:
    return x if x is None else reshaped(x, [1, 1, 1, x.shape[0]])


@kernel("aten.native_group_norm.default")
def group_norm(
    x: ttnn.Tensor, weight: Optional, bias: Optional, *_: Any, meta: Meta, compute_config: Any
) -> list[Optional]:
    """Of ttnn's two ops, this one takes torch's order of dimensions and any size, and gives the statistics."""
    results = ttnn.moreh_group_norm(
        _as_image(x),
        meta.args["group"],
        meta.args["eps"],
        _as_row(weight),
        _as_row(bias),
        are_required_outputs=[True, True, True],
        compute_kernel_config=compute_config,
    )
    return _as_declared(results, meta)


@kernel("aten.native_group_norm_backward.default")
def group_norm_backward(
    gradient: ttnn.Tensor,
    x: ttnn.Tensor,
    mean: ttnn.Tensor,
    rstd: ttnn.Tensor,
    weight: Optional,
    *_: Any,
    meta: Meta,
    compute_config: Any,
) -> list[Optional]:
    results = ttnn.moreh_group_norm_backward(
        _as_image(gradient),
        _as_image(x),
        *(cast(reshaped(it, [1, 1, *it.shape]), x.dtype) for it in (mean, rstd)),
        meta.args["group"],
        are_required_outputs=[output is not None for output in meta.outputs],
        gamma=_as_row(weight),
        compute_kernel_config=compute_config,
    )
    return _as_declared(results, meta)


@kernel("aten._weight_norm_interface.default")
def weight_norm(
    direction: ttnn.Tensor, length: ttnn.Tensor, dim: int, *, meta: Meta, compute_config: Any
) -> list[Optional]:
    rank = len(direction.shape)
    squares, others = ttnn.square(direction), [axis for axis in range(rank) if axis != dim % rank]
    norm = ttnn.sqrt(reduce(ttnn.sum, squares, others, True, compute_config) if others else squares)
    return _as_declared(
        [ttnn.multiply(direction, ttnn.divide(reshaped(length, norm.shape), norm)), norm], meta
    )
