"""gather, and every form of scatter."""

import math

import torch
import ttnn

from opvary import Decline, Meta, kernel

from ._copying import copying
from ._movement import cast, constant, filled, is_empty, nothing, reshaped, rows, sliced, tiles
from ._writing import Output, into

_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}
_EXTREMES = {"amax": (ttnn.max, ttnn.maximum), "amin": (ttnn.min, ttnn.minimum)}
_MOST_PAIRS = 2**27


@kernel("aten.gather.default")
def gather(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, sparse_grad: bool, *, output_tensor: Output = None
) -> ttnn.Tensor:
    if is_empty(index.shape):
        return nothing(x, index.shape)
    writing = into(output_tensor, x.dtype, keyword="out") if len(index.shape) > 1 else {}
    places = tiles(_in_2d(cast(index, ttnn.uint32)))
    found = ttnn.gather(tiles(_in_2d(x)), _from_the_end(x, dim), places, **writing)
    return reshaped(found, index.shape)


@kernel("aten.scatter.src", "aten.scatter.reduce", layout="row_major")
@copying
def scatter(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, source: ttnn.Tensor, reduce: str | None = None
) -> ttnn.Tensor:
    if is_empty(index.shape):
        return x
    operands = _in_2d(rows(x)), _from_the_end(x, dim), _in_2d(rows(index)), _in_2d(rows(source))
    return reshaped(
        ttnn.scatter_add(*operands) if reduce == "add" else ttnn.scatter(*operands, reduce=reduce), x.shape
    )


@kernel("aten.scatter.value", "aten.scatter.value_reduce", layout="row_major")
@copying
def scatter_value(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, value: float, reduce: str | None = None, *, meta: Meta
) -> ttnn.Tensor:
    if is_empty(index.shape):
        return x
    value = bool(value) if meta.outputs[0].dtype == torch.bool else value
    return scatter(x, dim, index, filled(x, index.shape, value), reduce)


@kernel("aten.scatter_add.default", layout="row_major")
def scatter_add(x: ttnn.Tensor, dim: int, index: ttnn.Tensor, source: ttnn.Tensor) -> ttnn.Tensor:
    return scatter(x, dim, index, source, "add")


@kernel("aten.scatter_reduce.two", layout="row_major")
@copying
def scatter_reduce(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, source: ttnn.Tensor, reduce: str, include_self: bool
) -> ttnn.Tensor:
    if is_empty(index.shape):
        return x
    if x.dtype == ttnn.int32 and reduce not in ("sum", "prod"):
        raise Decline(f"ttnn's scatter has no {reduce}, and its lowering here is for floats")
    if not include_self:
        x = scatter(x, dim, index, filled(x, index.shape, _NEUTRAL[reduce]))
    if reduce in _EXTREMES:
        return _scatter_extreme(x, dim, index, source, reduce)
    total = scatter(x, dim, index, source, "multiply" if reduce == "prod" else "add")
    if reduce != "mean":
        return total
    counts = scatter(filled(x, x.shape, include_self), dim, index, filled(x, index.shape, 1), "add")
    return ttnn.divide(tiles(total), ttnn.maximum(tiles(counts), 1.0))


def _scatter_extreme(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, source: ttnn.Tensor, reduce: str
) -> ttnn.Tensor:
    """ttnn's scatter only adds and multiplies, so each place is compared with each index."""
    shape, dim = list(x.shape), _from_the_end(x, dim)
    x, index, source = (ttnn.transpose(_in_2d(it), dim, -1) for it in (x, index, source))
    *outer, size = x.shape
    *index_outer, count = index.shape
    if outer != index_outer or math.prod(x.shape) * count > _MOST_PAIRS:
        raise Decline(f"ttnn's scatter has no {reduce}, and the index is too large or partial to lower it")
    for axis, end in enumerate(index.shape):
        source = sliced(source, axis, 0, end)
    index, source = (tiles(reshaped(it, (math.prod(outer), 1, count))) for it in (index, source))
    places = constant(torch.arange(size).reshape(1, size, 1), ttnn.int32, x, ttnn.TILE_LAYOUT)
    offered = ttnn.where(cast(ttnn.eq(places, index), x.dtype), source, _NEUTRAL[reduce])
    along, between = _EXTREMES[reduce]
    best = between(tiles(x), reshaped(along(offered, dim=-1, keepdim=True), x.shape))
    return reshaped(ttnn.transpose(best, dim, -1), shape)


def _in_2d(x: ttnn.Tensor) -> ttnn.Tensor:
    return reshaped(x, [1, 1, *x.shape][-2:]) if len(x.shape) < 2 else x


def _from_the_end(x: ttnn.Tensor, dim: int) -> int:
    return dim if dim < 0 else dim - max(len(x.shape), 1)
