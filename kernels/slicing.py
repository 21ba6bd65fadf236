"""Taking parts of a tensor, and putting parts together."""

import torch
import ttnn

from opvary import Meta, kernel

from ._copying import clone_aliased_results
from ._indexing import put_along
from ._movement import (
    cast,
    constant,
    empty_result,
    full_like,
    is_empty,
    joined,
    padded,
    repeated,
    reshaped,
    sliced,
    with_size,
)


@kernel("aten.slice.Tensor")
def slice_(x: ttnn.Tensor, dim: int, start: int | None, end: int | None, step: int) -> ttnn.Tensor:
    return sliced(x, dim, start, end, step)


@kernel("aten.select.int")
def select(x: ttnn.Tensor, dim: int, index: int, *, meta: Meta) -> ttnn.Tensor:
    return reshaped(sliced(x, dim, index, index + 1 or None), meta.shape)


@kernel("aten.unbind.int")
def unbind(x: ttnn.Tensor, dim: int, *, meta: Meta) -> list[ttnn.Tensor]:
    return [select(x, dim, index, meta=meta) for index in range(x.shape[dim])]


@kernel("aten.narrow.default")
def narrow(x: ttnn.Tensor, dim: int, start: int, length: int) -> ttnn.Tensor:
    start += x.shape[dim] if start < 0 else 0
    return sliced(x, dim, start, start + length)


@kernel(
    "aten.split.Tensor",
    "aten.unsafe_split.Tensor",
    "aten.split_with_sizes.default",
    "aten.unsafe_split_with_sizes.default",
    "aten.chunk.default",
)
def split(x: ttnn.Tensor, sizes: int | list[int], dim: int, *, meta: Meta) -> list[ttnn.Tensor]:
    lengths = [part.shape[dim] for part in meta.outputs]
    if is_empty(x.shape) or 0 in lengths or len(lengths) == 1:
        return [narrow(x, dim, sum(lengths[:index]), length) for index, length in enumerate(lengths)]
    return ttnn.split(x, sizes if isinstance(sizes, list) else lengths[0], dim % len(x.shape))


@kernel("aten.slice_scatter.default")
@clone_aliased_results
def slice_scatter(
    x: ttnn.Tensor, source: ttnn.Tensor, dim: int, start: int | None, end: int | None, step: int
) -> ttnn.Tensor:
    positions = range(x.shape[dim])[start:end:step]
    if is_empty(source.shape):
        return x
    if step > 1:
        return put_along(x, dim, constant(torch.tensor([positions]), ttnn.int32, x), source)
    return joined(
        [sliced(x, dim, 0, positions.start), cast(source, x.dtype), sliced(x, dim, positions.stop, None)], dim
    )


@kernel("aten.slice_backward.default", layout="row_major")
@clone_aliased_results
def slice_backward(
    grad: ttnn.Tensor, shape: list[int], dim: int, start: int, end: int, step: int
) -> ttnn.Tensor:
    positions = range(shape[dim])[start:end]
    if step > 1 or not positions:
        return slice_scatter(full_like(grad, shape, 0), grad, dim, start, end, step)
    return padded(grad, [(positions.start, shape[dim] - positions.stop)] + [(0, 0)] * (~dim % len(shape)))


@kernel("aten.select_backward.default", layout="row_major")
def select_backward(grad: ttnn.Tensor, shape: list[int], dim: int, index: int) -> ttnn.Tensor:
    index %= shape[dim]
    return slice_backward(reshaped(grad, with_size(shape, dim, 1)), shape, dim, index, index + 1, 1)


@kernel("aten.select_scatter.default")
def select_scatter(x: ttnn.Tensor, source: ttnn.Tensor, dim: int, index: int) -> ttnn.Tensor:
    index %= x.shape[dim]
    return slice_scatter(x, reshaped(source, with_size(x.shape, dim, 1)), dim, index, index + 1, 1)


@kernel("aten.cat.default")
@clone_aliased_results
def cat(tensors: list[ttnn.Tensor], dim: int, *, meta: Meta) -> ttnn.Tensor:
    if is_empty(meta.shape):
        return ttnn.empty(meta.shape, dtype=meta.dtype, layout=ttnn.TILE_LAYOUT, device=tensors[0].device())
    return joined([cast(part, meta.dtype) for part in tensors if not is_empty(part.shape)], dim)


@kernel("aten.stack.default")
@clone_aliased_results
def stack(tensors: list[ttnn.Tensor], dim: int, *, meta: Meta) -> ttnn.Tensor:
    if is_empty(meta.shape):
        return empty_result(tensors[0], meta.shape)
    return ttnn.stack([cast(part, meta.dtype) for part in tensors], dim % len(meta.shape))


@kernel("aten.repeat.default")
@clone_aliased_results
def repeat(x: ttnn.Tensor, repeats: list[int]) -> ttnn.Tensor:
    return repeated(x, repeats)


@kernel("aten.tile.default")
@clone_aliased_results
def tile(x: ttnn.Tensor, repeats: list[int]) -> ttnn.Tensor:
    return repeated(x, [1] * (len(x.shape) - len(repeats)) + repeats)
