"""Sums, means, variances, products and norms."""

import math
from typing import Any

import torch
import ttnn

from opvary import Meta, kernel

from ._copying import clone_aliased_results
from ._empty import if_empty
from ._movement import cast, reshaped, rows, sliced, tiles
from ._promotion import from_computing_dtype, full, in_computing_dtype
from ._reducing import Dims, log_sum_exp, reduce, reduced_size, scaled
from ._writing import Output, memory_kwargs, output_kwargs


def _dim_and_keepdim(meta: Meta) -> tuple[Dims, bool]:
    """Return the op's `dim` and `keepdim`, which some overloads lack or take in another position."""
    return meta.args.get("dim"), meta.args.get("keepdim", False)


@kernel("aten.sum.default", "aten.sum.dim_IntList")
@if_empty(0)
def total(
    x: ttnn.Tensor, *_: Any, meta: Meta, compute_config: Any, output_tensor: Output = None
) -> ttnn.Tensor:
    """Compute `aten.sum`."""
    x = in_computing_dtype(x, meta)
    y = reduce(ttnn.sum, x, *_dim_and_keepdim(meta), compute_config, **memory_kwargs(output_tensor))
    return from_computing_dtype(y, meta)


@kernel("aten.nansum.default")
@if_empty(0)
def nansum(x: ttnn.Tensor, *_: Any, meta: Meta, compute_config: Any) -> ttnn.Tensor:
    if meta.args["self"].is_floating_point():
        x = ttnn.where(ttnn.isnan(x), 0.0, x)
    return total(x, meta=meta, compute_config=compute_config)


@kernel("aten.mean.default", "aten.mean.dim")
@if_empty(math.nan)
def mean(
    x: ttnn.Tensor, *_: Any, meta: Meta, compute_config: Any, output_tensor: Output = None
) -> ttnn.Tensor:
    return reduce(
        ttnn.mean,
        cast(x, meta.dtype),
        *_dim_and_keepdim(meta),
        compute_config,
        **memory_kwargs(output_tensor),
    )


@kernel(
    *(f"aten.{name}.{overload}" for name in ("var", "std") for overload in ("default", "dim", "correction")),
    "aten.var_mean.correction",
    "aten.std_mean.correction",
)
@if_empty(math.nan)
def variance_or_std(x: ttnn.Tensor, *_: Any, meta: Meta, compute_config: Any) -> Any:
    """Compute the variance or the standard deviation, with the mean if the op returns it."""
    name = meta.op.split(".")[1]
    is_std = name.startswith("std")
    correction = meta.args.get("unbiased", meta.args.get("correction"))
    correction = 1 if correction is None else correction
    dim, keepdim = _dim_and_keepdim(meta)
    terms = reduced_size(x, dim)
    is_bessel = correction == 1 < terms  # the only correction that ttnn supports
    y = reduce(ttnn.std if is_std else ttnn.var, x, dim, keepdim, compute_config, correction=is_bessel)
    if terms == 1 <= correction:  # 0 / 0, which a bfloat16 op would return as inf
        y = full(meta.shape, math.nan, meta.dtype, x.device())
    elif terms <= correction:
        y = ttnn.where(ttnn.gtz(y), math.inf, math.nan)
    elif not is_bessel:
        y = scaled(y, (terms / (terms - correction)) ** (0.5 if is_std else 1))
    return (y, reduce(ttnn.mean, x, dim, keepdim, compute_config)) if name.endswith("mean") else y


@kernel("aten.logsumexp.default")
@if_empty(-math.inf)
def logsumexp(x: ttnn.Tensor, dim: Dims, _keepdim: bool, *, meta: Meta, compute_config: Any) -> ttnn.Tensor:
    return reshaped(log_sum_exp(cast(x, meta.dtype), dim, compute_config), meta.shape)


@kernel("aten.cumsum.default", "aten.cumprod.default")
@if_empty(0)
@clone_aliased_results
def cumulative(x: ttnn.Tensor, dim: int, *, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
    x = in_computing_dtype(x, meta)
    function = getattr(ttnn, meta.op.split(".")[1])
    if meta.shape:
        is_final = meta.outputs[0].is_floating_point() or meta.outputs[0].dtype in (torch.int32, torch.int64)
        x = function(x, dim, **output_kwargs(output_tensor if is_final else None, x.dtype, x, keyword="out"))
    return from_computing_dtype(x, meta)


@kernel("aten.prod.default", "aten.prod.dim_int")
@if_empty(1)
@clone_aliased_results
def product(x: ttnn.Tensor, *_: Any, meta: Meta) -> ttnn.Tensor:
    x, dim = in_computing_dtype(x, meta), meta.args.get("dim")
    if not len(x.shape):
        return from_computing_dtype(x, meta)
    if meta.outputs[0].is_floating_point():
        return reshaped(ttnn.prod(x, dim), meta.shape)
    if dim is None:
        x, dim = reshaped(x, [reduced_size(x, None)]), 0
    # ttnn multiplies integers only as a running product.
    return from_computing_dtype(reshaped(sliced(ttnn.cumprod(x, dim), dim, -1, None), meta.shape), meta)


def _norm(x: ttnn.Tensor, order: float, dim: Dims, keepdim: bool, config: Any) -> ttnn.Tensor:
    """Return the vector norm of this `order` over `dim`."""
    if order == 2:
        return ttnn.sqrt(reduce(ttnn.sum, ttnn.square(x), dim, keepdim, config))
    if order == 0:
        return reduce(ttnn.sum, ttnn.nez(x), dim, keepdim, config)
    simple = {1: ttnn.sum, math.inf: ttnn.max, -math.inf: ttnn.min}
    if order in simple:
        return reduce(simple[order], ttnn.abs(x), dim, keepdim, config)
    return ttnn.pow(reduce(ttnn.sum, ttnn.pow(ttnn.abs(x), float(order)), dim, keepdim, config), 1 / order)


@kernel("aten.linalg_vector_norm.default", "aten.norm.Scalar", "aten.norm.ScalarOpt_dim")
@if_empty(0)
def norm(x: ttnn.Tensor, order: float | None, *_: Any, meta: Meta, compute_config: Any) -> ttnn.Tensor:
    return _norm(cast(x, meta.dtype), 2 if order is None else order, *_dim_and_keepdim(meta), compute_config)


@kernel("aten._cdist_forward.default")
def cdist(
    first: ttnn.Tensor, second: ttnn.Tensor, order: float, _mode: int | None, *, compute_config: Any
) -> ttnn.Tensor:
    differences = ttnn.subtract(ttnn.unsqueeze(first, -2), ttnn.unsqueeze(second, -3))
    return _norm(differences, order, -1, False, compute_config)


@kernel("aten._pdist_forward.default")
def pdist(x: ttnn.Tensor, order: float, *, device: Any, compute_config: Any) -> ttnn.Tensor:
    size = x.shape[0]
    first, second = torch.triu_indices(size, size, 1)
    upper_triangle = ttnn.from_torch(
        (first * size + second)[None], dtype=ttnn.uint32, layout=ttnn.TILE_LAYOUT, device=device
    )
    distances = rows(cdist(x, x, order, None, compute_config=compute_config))
    return reshaped(
        ttnn.gather(tiles(reshaped(distances, [1, size * size])), 1, upper_triangle), [len(first)]
    )
