"""Ops that read or write at the positions given by an index tensor or a mask."""

import math

import torch
import ttnn

from opvary import Decline, Meta, kernel

from ._copying import clone_aliased_results
from ._indexing import nonzero_coordinates, put_along, take_along
from ._movement import (
    cast,
    empty_result,
    expanded,
    full_like,
    is_empty,
    padded,
    permuted,
    reshaped,
    rows,
    sliced,
    tiles,
)
from ._promotion import from_counts, to_scalar

Indices = list[ttnn.Tensor | None]
_ROW_MAJOR_DATA = {"self": "row_major", "source": "row_major", "values": "row_major", "weight": "row_major"}


@kernel("aten.embedding.default", layout=_ROW_MAJOR_DATA)
def embedding(weight: ttnn.Tensor, indices: ttnn.Tensor, *only_for_gradients: int) -> ttnn.Tensor:
    return take_along(weight, 0, indices)


@kernel("aten.embedding_dense_backward.default")
def embedding_backward(
    grad: ttnn.Tensor, indices: ttnn.Tensor, count: int, padding_index: int, by_frequency: bool, *, meta: Meta
) -> ttnn.Tensor:
    if by_frequency:
        raise Decline("ttnn.embedding_bw does not scale by frequency")
    tokens, width = math.prod(indices.shape), grad.shape[-1]
    if tokens == 0:
        return full_like(grad, meta.shape, 0)
    grad = reshaped(grad, (1, 1, tokens, width))
    if padding_index >= 0:
        is_counted = cast(ttnn.ne(reshaped(indices, (1, 1, tokens, 1)), padding_index), grad.dtype)
        grad = ttnn.where(is_counted, grad, 0.0)
    # ttnn takes whole tiles. The padding tokens add zeros to the first row's gradient.
    grad = padded(grad, [(0, -tokens % 32), (0, -width % 32)])
    indices = padded(reshaped(rows(cast(indices, ttnn.uint32)), (1, 1, 1, tokens)), [(0, -tokens % 32)])
    weight = ttnn.empty([count, grad.shape[-1]], dtype=grad.dtype, layout=grad.layout, device=grad.device())
    result = ttnn.embedding_bw(indices, weight, grad, dtype=grad.dtype)
    return sliced(reshaped(result, weight.shape), -1, 0, width)


@kernel("aten.index_select.default", layout=_ROW_MAJOR_DATA)
def index_select(x: ttnn.Tensor, dim: int, index: ttnn.Tensor, *, meta: Meta) -> ttnn.Tensor:
    return reshaped(take_along(x, dim, index), meta.shape)


@kernel("aten.take.default", layout=_ROW_MAJOR_DATA)
def take(x: ttnn.Tensor, index: ttnn.Tensor) -> ttnn.Tensor:
    return take_along(x, 0, _wrap_negative(index, math.prod(x.shape)), len(x.shape))


@kernel("aten.index_add.default", layout="row_major")
@clone_aliased_results
def index_add(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, source: ttnn.Tensor, alpha: float, *, meta: Meta
) -> ttnn.Tensor:
    if alpha != 1 and not is_empty(source.shape):
        source = ttnn.multiply(tiles(source), to_scalar(alpha, source.dtype))
    return from_counts(put_along(x, dim, index, source, add=True), meta)


@kernel("aten.index_copy.default", layout="row_major")
@clone_aliased_results
def index_copy(x: ttnn.Tensor, dim: int, index: ttnn.Tensor, source: ttnn.Tensor) -> ttnn.Tensor:
    return put_along(x, dim, index, source)


@kernel("aten.index_fill.int_Scalar", layout=_ROW_MAJOR_DATA)
@clone_aliased_results
def index_fill(x: ttnn.Tensor, dim: int, index: ttnn.Tensor, value: float, *, meta: Meta) -> ttnn.Tensor:
    if is_empty(index.shape) or is_empty(x.shape):
        return x
    shape = list(x.shape) or [1]
    index = reshaped(rows(cast(_wrap_negative(index, shape[dim]), ttnn.uint32)), [math.prod(index.shape)])
    value = to_scalar(bool(value) if meta.outputs[0].dtype == torch.bool else value, x.dtype)
    return reshaped(ttnn.index_fill(reshaped(rows(x), shape), dim % len(shape), index, value), x.shape)


@kernel("aten.nonzero.default", layout="row_major")
def nonzero(x: ttnn.Tensor, *, meta: Meta) -> ttnn.Tensor:
    if len(x.shape) > 4:
        raise Decline("ttnn.nonzero takes at most four dimensions")
    if is_empty(x.shape):
        return ttnn.empty(meta.shape, dtype=ttnn.int32, layout=ttnn.TILE_LAYOUT, device=x.device())
    return sliced(nonzero_coordinates(x, meta.shape[0]), 1, 4 - len(x.shape), None)


@kernel("aten.masked_select.default", layout="row_major")
def masked_select(x: ttnn.Tensor, mask: ttnn.Tensor, *, meta: Meta) -> ttnn.Tensor:
    shape = torch.broadcast_shapes(list(x.shape), list(mask.shape))
    if is_empty(shape):
        return empty_result(x, meta.shape)
    return take_along(
        expanded(x, shape), 0, _true_positions(expanded(mask, shape), meta.shape[0]), len(shape)
    )


@kernel("aten.masked_scatter.default")
@clone_aliased_results
def masked_scatter(x: ttnn.Tensor, mask: ttnn.Tensor, source: ttnn.Tensor, *, meta: Meta) -> ttnn.Tensor:
    if is_empty(meta.shape) or is_empty(source.shape):
        return expanded(x, meta.shape)
    mask = expanded(mask, meta.shape)
    flat_mask = cast(reshaped(mask, (1, math.prod(meta.shape))), ttnn.int32)
    source_index = ttnn.multiply(ttnn.subtract(ttnn.cumsum(flat_mask, dim=-1), 1), flat_mask)
    values = tiles(reshaped(take_along(source, 0, source_index, len(source.shape)), meta.shape))
    return ttnn.where(cast(mask, x.dtype), values, expanded(x, meta.shape))


@kernel("aten.index.Tensor", "aten._unsafe_index.Tensor", layout=_ROW_MAJOR_DATA)
def index(x: ttnn.Tensor, indices: Indices, *, meta: Meta) -> ttnn.Tensor:
    if is_empty(meta.shape):
        return empty_result(x, meta.shape)
    advanced = _AdvancedIndex(x, indices, meta)
    position = advanced.position(meta.shape[advanced.last_axis(len(meta.shape))] if advanced.has_mask else 0)
    return reshaped(
        take_along(permuted(x, advanced.order), advanced.dim, position, advanced.count), meta.shape
    )


@kernel(
    "aten.index_put.default",
    "aten._unsafe_index_put.default",
    "aten._index_put_impl.default",
    layout=_ROW_MAJOR_DATA,
)
@clone_aliased_results
def index_put(
    x: ttnn.Tensor, indices: Indices, values: ttnn.Tensor, accumulate: bool, *unsafe: bool, meta: Meta
) -> ttnn.Tensor:
    index_tensors = [tensor for tensor in indices if tensor is not None]
    if any(is_empty(tensor.shape) for tensor in (x, values, *index_tensors)):
        return x
    advanced = _AdvancedIndex(x, indices, meta)
    shape = [x.shape[dim] for dim in advanced.order]
    before, after = shape[: advanced.dim], shape[advanced.dim + advanced.count :]
    # A mask selects as many elements as there are values, unless one value is broadcast to all.
    num_selected = [*[1] * (len(after) + 1), *values.shape][-len(after) - 1]
    if advanced.has_mask and num_selected == 1:
        result = _put_where(x, index_tensors[0], values, advanced, accumulate)
        return from_counts(result, meta) if accumulate else result
    position = advanced.position(num_selected)
    values = expanded(values, [*before, *position.shape, *after])
    result = put_along(
        permuted(x, advanced.order), advanced.dim, position, values, advanced.count, add=accumulate
    )
    result = permuted(result, [advanced.order.index(dim) for dim in range(len(shape))])
    return from_counts(result, meta) if accumulate else result


def _put_where(
    x: ttnn.Tensor, mask: ttnn.Tensor, values: ttnn.Tensor, advanced: "_AdvancedIndex", add: bool
) -> ttnn.Tensor:
    """Write or add the same `values` at every position where `mask` is true."""
    x, after = tiles(x), len(x.shape) - advanced.dim - advanced.count
    sizes = [*[1] * len(x.shape), *values.shape][-(advanced.dim + 1 + after) :]
    values = reshaped(values, [*sizes[: advanced.dim], *[1] * advanced.count, *sizes[advanced.dim + 1 :]])
    values = tiles(expanded(cast(values, x.dtype), x.shape))
    mask = expanded(reshaped(cast(mask, x.dtype), [*mask.shape, *[1] * after]), x.shape)
    return ttnn.where(mask, ttnn.add(x, values) if add else values, x)


class _AdvancedIndex:
    """The dimensions that a list of advanced indices addresses.

    After the tensor is permuted by `order`, they are the `count` adjacent dimensions that start at `dim`.
    """

    def __init__(self, x: ttnn.Tensor, indices: Indices, meta: Meta) -> None:
        self.indices = [index for index in indices if index is not None]
        index_metas = meta.args["indices"]
        masks = [
            index for index in index_metas if index is not None and index.dtype in (torch.bool, torch.uint8)
        ]
        if masks and len(self.indices) > 1:
            raise Decline(
                "beside other indices, the number of marks in a mask does not follow from the shapes"
            )
        dims = [dim for dim, index in enumerate(index_metas) if index is not None]
        self.sizes = [x.shape[dim] for dim in dims]
        if masks:
            dims = list(range(dims[0], dims[0] + masks[0].ndim))
        if not dims:
            raise Decline("no dimension is indexed")
        all_dims = list(range(len(x.shape)))
        are_adjacent = dims == all_dims[dims[0] : dims[-1] + 1]
        self.order = all_dims if are_adjacent else dims + [dim for dim in all_dims if dim not in dims]
        self.dim = dims[0] if are_adjacent else 0
        self.count = len(dims)
        self.has_mask = bool(masks)

    def last_axis(self, result_rank: int) -> int:
        """Return the last dimension of the result that comes from the indices."""
        return result_rank - 1 - (len(self.order) - self.dim - self.count)

    def position(self, num_selected: int) -> ttnn.Tensor:
        """Return the flat positions within the indexed dimensions.

        If the index is a mask, `num_selected` is the number of its true elements.
        """
        if self.has_mask:
            return _true_positions(self.indices[0], num_selected)
        parts = [_wrap_negative(index, size) for index, size in zip(self.indices, self.sizes, strict=True)]
        shape = torch.broadcast_shapes(*(list(part.shape) for part in parts))
        total = expanded(parts[0], shape)
        for part, size in zip(parts[1:], self.sizes[1:], strict=True):
            total = ttnn.add(ttnn.multiply(total, size), expanded(part, shape))
        return total


def _wrap_negative(index: ttnn.Tensor, size: int) -> ttnn.Tensor:
    """Add `size` to each negative index."""
    if is_empty(index.shape):
        return index
    index = tiles(index)
    return ttnn.add(index, ttnn.multiply(ttnn.ltz(index), size))


def _true_positions(mask: ttnn.Tensor, count: int) -> ttnn.Tensor:
    """Return the flat positions of the `count` true elements of `mask`."""
    coordinates = nonzero_coordinates(reshaped(rows(mask), [math.prod(mask.shape)]), count)
    return reshaped(sliced(coordinates, 1, 3, 4), [count])
