"""gather, and every form of scatter."""

import math

import torch
import ttnn

from opvary import Decline, Meta, kernel

from ._copying import clone_aliased_results
from ._movement import cast, constant, empty_result, full_like, is_empty, reshaped, rows, sliced, tiles
from ._promotion import from_counts, is_float
from ._writing import Output, output_kwargs

_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}
_EXTREMES = {"amax": (ttnn.max, ttnn.maximum), "amin": (ttnn.min, ttnn.minimum)}
_MAX_COMPARISONS = 2**27


@kernel("aten.gather.default")
def gather(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, sparse_grad: bool, *, output_tensor: Output = None
) -> ttnn.Tensor:
    if is_empty(index.shape):
        return empty_result(x, index.shape)
    out_kwargs = output_kwargs(output_tensor, x.dtype, keyword="out") if len(index.shape) > 1 else {}
    positions = tiles(_at_least_2d(cast(index, ttnn.uint32)))
    gathered = ttnn.gather(tiles(_at_least_2d(x)), _negative_dim(x, dim), positions, **out_kwargs)
    return reshaped(gathered, index.shape)


@kernel("aten.scatter.src", "aten.scatter.reduce", layout="row_major")
@clone_aliased_results
def scatter(
    x: ttnn.Tensor,
    dim: int,
    index: ttnn.Tensor,
    source: ttnn.Tensor,
    reduce: str | None = None,
    *,
    meta: Meta,
) -> ttnn.Tensor:
    result = _scatter(x, dim, index, source, reduce)
    return from_counts(result, meta) if reduce == "add" else result


def _scatter(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, source: ttnn.Tensor, reduce: str | None = None
) -> ttnn.Tensor:
    if is_empty(index.shape):
        return x
    operands = (
        _at_least_2d(rows(x)),
        _negative_dim(x, dim),
        _at_least_2d(rows(index)),
        _at_least_2d(rows(source)),
    )
    return reshaped(
        ttnn.scatter_add(*operands) if reduce == "add" else ttnn.scatter(*operands, reduce=reduce), x.shape
    )


@kernel("aten.scatter.value", "aten.scatter.value_reduce", layout="row_major")
@clone_aliased_results
def scatter_value(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, value: float, reduce: str | None = None, *, meta: Meta
) -> ttnn.Tensor:
    if is_empty(index.shape):
        return x
    value = bool(value) if meta.outputs[0].dtype == torch.bool else value
    return scatter(x, dim, index, full_like(x, index.shape, value), reduce, meta=meta)


@kernel("aten.scatter_add.default", layout="row_major")
def scatter_add(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, source: ttnn.Tensor, *, meta: Meta
) -> ttnn.Tensor:
    return scatter(x, dim, index, source, "add", meta=meta)


@kernel("aten.scatter_reduce.two", layout="row_major")
@clone_aliased_results
def scatter_reduce(
    x: ttnn.Tensor,
    dim: int,
    index: ttnn.Tensor,
    source: ttnn.Tensor,
    reduce: str,
    include_self: bool,
    *,
    meta: Meta,
) -> ttnn.Tensor:
    if is_empty(index.shape):
        return x
    if not is_float(x.dtype) and reduce not in ("sum", "prod"):
        raise Decline(f"ttnn's scatter has no {reduce}, and its lowering here is for floats")
    if not include_self:
        neutral = _NEUTRAL[reduce]
        if meta.outputs[0].dtype == torch.bool:
            neutral = neutral > 0
        x = _scatter(x, dim, index, full_like(x, index.shape, neutral))
    if reduce in _EXTREMES:
        return _scatter_extreme(x, dim, index, source, reduce)
    total = scatter(x, dim, index, source, "multiply" if reduce == "prod" else "add", meta=meta)
    if reduce != "mean":
        return total
    counts = _scatter(full_like(x, x.shape, include_self), dim, index, full_like(x, index.shape, 1), "add")
    return ttnn.divide(tiles(total), ttnn.maximum(tiles(counts), 1.0))


def _scatter_extreme(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, source: ttnn.Tensor, reduce: str
) -> ttnn.Tensor:
    """Scatter with `amax` or `amin`, by comparing every output position with every index.

    ttnn's scatter can only add and multiply.
    """
    shape, dim = list(x.shape), _negative_dim(x, dim)
    x, index, source = (ttnn.transpose(_at_least_2d(tensor), dim, -1) for tensor in (x, index, source))
    *outer, size = x.shape
    *index_outer, count = index.shape
    if outer != index_outer or math.prod(x.shape) * count > _MAX_COMPARISONS:
        raise Decline(f"ttnn's scatter has no {reduce}, and the index is too large or partial to lower it")
    for axis, end in enumerate(index.shape):
        source = sliced(source, axis, 0, end)
    index, source = (tiles(reshaped(tensor, (math.prod(outer), 1, count))) for tensor in (index, source))
    positions = constant(torch.arange(size).reshape(1, size, 1), ttnn.int32, x, ttnn.TILE_LAYOUT)
    candidates = ttnn.where(cast(ttnn.eq(positions, index), x.dtype), source, _NEUTRAL[reduce])
    reduction, elementwise = _EXTREMES[reduce]
    best = elementwise(tiles(x), reshaped(reduction(candidates, dim=-1, keepdim=True), x.shape))
    return reshaped(ttnn.transpose(best, dim, -1), shape)


def _at_least_2d(x: ttnn.Tensor) -> ttnn.Tensor:
    return reshaped(x, [1, 1, *x.shape][-2:]) if len(x.shape) < 2 else x


def _negative_dim(x: ttnn.Tensor, dim: int) -> int:
    """Return `dim` counted from the end, so that it survives added leading dimensions."""
    return dim if dim < 0 else dim - max(len(x.shape), 1)
