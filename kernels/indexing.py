"""Reading and writing at the positions that a tensor names."""

import math

import torch
import ttnn

from opvary import Decline, Meta, kernel

from ._copying import copying
from ._indexing import nonzero_at, taken, written
from ._movement import (
    cast,
    expanded,
    filled,
    is_empty,
    nothing,
    padded,
    permuted,
    reshaped,
    rows,
    sliced,
    tiles,
)

Indices = list[ttnn.Tensor | None]
_SELF_IN_ROWS = {"self": "row_major", "source": "row_major", "values": "row_major", "weight": "row_major"}


@kernel("aten.embedding.default", layout=_SELF_IN_ROWS)
def embedding(weight: ttnn.Tensor, indices: ttnn.Tensor, *only_for_gradients: int) -> ttnn.Tensor:
    return taken(weight, 0, indices)


@kernel("aten.embedding_dense_backward.default")
def embedding_backward(
    grad: ttnn.Tensor, indices: ttnn.Tensor, count: int, padding_index: int, by_frequency: bool, *, meta: Meta
) -> ttnn.Tensor:
    if by_frequency:
        raise Decline("ttnn.embedding_bw does not scale by frequency")
    tokens, width = math.prod(indices.shape), grad.shape[-1]
    if tokens == 0:
        return filled(grad, meta.shape, 0)
    grad = reshaped(grad, (1, 1, tokens, width))
    if padding_index >= 0:
        is_counted = cast(ttnn.ne(reshaped(indices, (1, 1, tokens, 1)), padding_index), grad.dtype)
        grad = ttnn.where(is_counted, grad, 0.0)
    # ttnn takes whole tiles. The added tokens bring zeros to the first row.
    grad = padded(grad, [(0, -tokens % 32), (0, -width % 32)])
    indices = padded(reshaped(rows(cast(indices, ttnn.uint32)), (1, 1, 1, tokens)), [(0, -tokens % 32)])
    weight = ttnn.empty([count, grad.shape[-1]], dtype=grad.dtype, layout=grad.layout, device=grad.device())
    result = ttnn.embedding_bw(indices, weight, grad, dtype=grad.dtype)
    return sliced(reshaped(result, weight.shape), -1, 0, width)


@kernel("aten.index_select.default", layout=_SELF_IN_ROWS)
def index_select(x: ttnn.Tensor, dim: int, index: ttnn.Tensor, *, meta: Meta) -> ttnn.Tensor:
    return reshaped(taken(x, dim, index), meta.shape)


@kernel("aten.take.default", layout=_SELF_IN_ROWS)
def take(x: ttnn.Tensor, index: ttnn.Tensor) -> ttnn.Tensor:
    return taken(x, 0, _wrapped(index, math.prod(x.shape)), len(x.shape))


@kernel("aten.index_add.default", layout="row_major")
@copying
def index_add(x: ttnn.Tensor, dim: int, index: ttnn.Tensor, source: ttnn.Tensor, alpha: float) -> ttnn.Tensor:
    return written(x, dim, index, source if alpha == 1 else ttnn.multiply(tiles(source), alpha), add=True)


@kernel("aten.index_copy.default", layout="row_major")
@copying
def index_copy(x: ttnn.Tensor, dim: int, index: ttnn.Tensor, source: ttnn.Tensor) -> ttnn.Tensor:
    return written(x, dim, index, source)


@kernel("aten.index_fill.int_Scalar", layout=_SELF_IN_ROWS)
@copying
def index_fill(x: ttnn.Tensor, dim: int, index: ttnn.Tensor, value: float) -> ttnn.Tensor:
    if is_empty(index.shape) or is_empty(x.shape):
        return x
    shape = list(x.shape) or [1]
    index = reshaped(rows(cast(_wrapped(index, shape[dim]), ttnn.uint32)), [math.prod(index.shape)])
    value = int(value) if x.dtype == ttnn.int32 else float(value)
    return reshaped(ttnn.index_fill(reshaped(rows(x), shape), dim % len(shape), index, value), x.shape)


@kernel("aten.nonzero.default", layout="row_major")
def nonzero(x: ttnn.Tensor, *, meta: Meta) -> ttnn.Tensor:
    if len(x.shape) > 4:
        raise Decline("ttnn.nonzero takes at most four dimensions")
    if is_empty(x.shape):
        return ttnn.empty(meta.shape, dtype=ttnn.int32, layout=ttnn.TILE_LAYOUT, device=x.device())
    return sliced(nonzero_at(x, meta.shape[0]), 1, 4 - len(x.shape), None)


@kernel("aten.masked_select.default", layout="row_major")
def masked_select(x: ttnn.Tensor, mask: ttnn.Tensor, *, meta: Meta) -> ttnn.Tensor:
    shape = torch.broadcast_shapes(list(x.shape), list(mask.shape))
    if is_empty(shape):
        return nothing(x, meta.shape)
    return taken(expanded(x, shape), 0, _true_at(expanded(mask, shape), meta.shape[0]), len(shape))


@kernel("aten.masked_scatter.default")
@copying
def masked_scatter(x: ttnn.Tensor, mask: ttnn.Tensor, source: ttnn.Tensor, *, meta: Meta) -> ttnn.Tensor:
    if is_empty(meta.shape) or is_empty(source.shape):
        return expanded(x, meta.shape)
    mask = expanded(mask, meta.shape)
    marks = cast(reshaped(mask, (1, math.prod(meta.shape))), ttnn.int32)
    turns = ttnn.multiply(ttnn.subtract(ttnn.cumsum(marks, dim=-1), 1), marks)
    values = tiles(reshaped(taken(source, 0, turns, len(source.shape)), meta.shape))
    return ttnn.where(cast(mask, x.dtype), values, expanded(x, meta.shape))


@kernel("aten.index.Tensor", "aten._unsafe_index.Tensor", layout=_SELF_IN_ROWS)
def index(x: ttnn.Tensor, indices: Indices, *, meta: Meta) -> ttnn.Tensor:
    if is_empty(meta.shape):
        return nothing(x, meta.shape)
    place = _Place(x, indices, meta)
    position = place.position(meta.shape[place.last_axis(len(meta.shape))] if place.has_mask else 0)
    return reshaped(taken(permuted(x, place.order), place.dim, position, place.count), meta.shape)


@kernel(
    "aten.index_put.default",
    "aten._unsafe_index_put.default",
    "aten._index_put_impl.default",
    layout=_SELF_IN_ROWS,
)
@copying
def index_put(
    x: ttnn.Tensor, indices: Indices, values: ttnn.Tensor, accumulate: bool, *unsafe: bool, meta: Meta
) -> ttnn.Tensor:
    given = [it for it in indices if it is not None]
    if any(is_empty(it.shape) for it in (x, values, *given)):
        return x
    place = _Place(x, indices, meta)
    shape = [x.shape[dim] for dim in place.order]
    before, after = shape[: place.dim], shape[place.dim + place.count :]
    # A mask has as many marks as there are values, unless those are the same for all.
    marks = [*[1] * (len(after) + 1), *values.shape][-len(after) - 1]
    if place.has_mask and marks == 1:
        return _put_where(x, given[0], values, place, accumulate)
    position = place.position(marks)
    values = expanded(values, [*before, *position.shape, *after])
    result = written(permuted(x, place.order), place.dim, position, values, place.count, add=accumulate)
    return permuted(result, [place.order.index(dim) for dim in range(len(shape))])


def _put_where(
    x: ttnn.Tensor, mask: ttnn.Tensor, values: ttnn.Tensor, place: "_Place", add: bool
) -> ttnn.Tensor:
    """The same values at every mark."""
    x, after = tiles(x), len(x.shape) - place.dim - place.count
    sizes = [*[1] * len(x.shape), *values.shape][-(place.dim + 1 + after) :]
    values = reshaped(values, [*sizes[: place.dim], *[1] * place.count, *sizes[place.dim + 1 :]])
    values = tiles(expanded(cast(values, x.dtype), x.shape))
    mask = expanded(reshaped(cast(mask, x.dtype), [*mask.shape, *[1] * after]), x.shape)
    return ttnn.where(mask, ttnn.add(x, values) if add else values, x)


class _Place:
    """Where advanced indices point: `count` neighbouring dimensions from `dim` on, once put in `order`."""

    def __init__(self, x: ttnn.Tensor, indices: Indices, meta: Meta) -> None:
        self.indices = [it for it in indices if it is not None]
        seen = meta.args["indices"]
        masks = [it for it in seen if it is not None and it.dtype in (torch.bool, torch.uint8)]
        if masks and len(self.indices) > 1:
            raise Decline(
                "beside other indices, the number of marks in a mask does not follow from the shapes"
            )
        dims = [dim for dim, it in enumerate(seen) if it is not None]
        self.sizes = [x.shape[dim] for dim in dims]
        if masks:
            dims = list(range(dims[0], dims[0] + masks[0].ndim))
        if not dims:
            raise Decline("no dimension is indexed")
        everything = list(range(len(x.shape)))
        together = dims == everything[dims[0] : dims[-1] + 1]
        self.order = everything if together else dims + [dim for dim in everything if dim not in dims]
        self.dim, self.count, self.has_mask = dims[0] if together else 0, len(dims), bool(masks)

    def last_axis(self, result_rank: int) -> int:
        """The last of the result's dimensions that the indices make."""
        return result_rank - 1 - (len(self.order) - self.dim - self.count)

    def position(self, marks: int) -> ttnn.Tensor:
        """The flat position within those dimensions. A mask has `marks` marks."""
        if self.has_mask:
            return _true_at(self.indices[0], marks)
        parts = [_wrapped(index, size) for index, size in zip(self.indices, self.sizes, strict=True)]
        shape = torch.broadcast_shapes(*(list(part.shape) for part in parts))
        total = expanded(parts[0], shape)
        for part, size in zip(parts[1:], self.sizes[1:], strict=True):
            total = ttnn.add(ttnn.multiply(total, size), expanded(part, shape))
        return total


def _wrapped(index: ttnn.Tensor, size: int) -> ttnn.Tensor:
    """A negative index counts from the end."""
    if is_empty(index.shape):
        return index
    index = tiles(index)
    return ttnn.add(index, ttnn.multiply(ttnn.ltz(index), size))


def _true_at(mask: ttnn.Tensor, marks: int) -> ttnn.Tensor:
    """The flat positions of the marks."""
    coordinates = nonzero_at(reshaped(rows(mask), [math.prod(mask.shape)]), marks)
    return reshaped(sliced(coordinates, 1, 3, 4), [marks])
