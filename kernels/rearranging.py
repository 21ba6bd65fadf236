"""Ops that put the same elements in a fixed new order."""

import math

import torch
import ttnn
from torch.nn import functional

from opvary import Decline, Meta, kernel

from ._copying import clone_aliased_results
from ._indexing import flat_positions, gather_flat, move_pixels, take_along
from ._movement import is_empty, padded, per_axis, permuted, reshaped, rows, sliced

Sizes = list[int]


@kernel("aten.flip.default", layout="row_major")
@clone_aliased_results
def flip(x: ttnn.Tensor, dims: Sizes) -> ttnn.Tensor:
    if not len(x.shape):
        return x
    for dim in dims:
        if x.shape[dim] > 1:
            x = take_along(x, dim, torch.arange(x.shape[dim]).flip(0))
    return x


@kernel("aten.roll.default", layout="row_major")
@clone_aliased_results
def roll(x: ttnn.Tensor, shifts: Sizes, dims: Sizes) -> ttnn.Tensor:
    if math.prod(x.shape) <= 1:
        return x
    return ttnn.roll(x, shifts, dims) if dims else ttnn.roll(x, shifts[0])


@kernel("aten.tril.default", "aten.triu.default")
def triangle(x: ttnn.Tensor, diagonal: int, *, meta: Meta) -> ttnn.Tensor:
    function = ttnn.tril if "tril" in meta.op else ttnn.triu
    return x if is_empty(x.shape) else reshaped(function(x, diagonal=diagonal), meta.shape)


@kernel("aten.repeat_interleave.self_int")
@clone_aliased_results
def repeat_interleave(
    x: ttnn.Tensor, repeats: int, dim: int | None, *size: int | None, meta: Meta
) -> ttnn.Tensor:
    if is_empty(meta.shape):
        return reshaped(x, meta.shape)
    if dim is None or len(x.shape) < 2:
        x, dim = reshaped(x, (1, math.prod(x.shape))), 1
    return reshaped(ttnn.repeat_interleave(x, repeats, dim % len(x.shape)), meta.shape)


@kernel("aten.as_strided.default", layout="row_major")
def as_strided(x: ttnn.Tensor, size: Sizes, stride: Sizes, offset: int | None, *, meta: Meta) -> ttnn.Tensor:
    """Gather the elements that the strides address, or decline if one lies outside the tensor."""
    source = meta.args["self"]
    if is_empty(size):
        return reshaped(x, size)
    length = 1 + sum((count - 1) * step for count, step in zip(source.shape, source.stride(), strict=True))
    addresses = torch.arange(length).as_strided(source.shape, source.stride()).flatten()
    storage = torch.full([length], -1).index_put([addresses], torch.arange(source.numel()))
    end = (offset or 0) + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if end >= length or (table := storage.as_strided(size, stride, offset or 0)).min() < 0:
        raise Decline("it reads memory that is not part of the tensor")
    return gather_flat(x, table)


@kernel("aten.resize.default", layout="row_major")
@clone_aliased_results
def resize(x: ttnn.Tensor, size: Sizes, *, meta: Meta) -> ttnn.Tensor:
    if math.prod(size) > math.prod(x.shape) or not meta.args["self"].is_contiguous():
        raise Decline("it reads memory that is not part of the tensor")
    return reshaped(sliced(reshaped(x, (1, math.prod(x.shape))), 1, 0, math.prod(size)), size)


@kernel("aten.diagonal.default", layout="row_major")
def diagonal(x: ttnn.Tensor, offset: int, first: int, second: int) -> ttnn.Tensor:
    rank = len(x.shape)
    pair = [first % rank, second % rank]
    x = permuted(x, [dim for dim in range(rank) if dim not in pair] + pair)
    return take_along(x, -2, flat_positions(list(x.shape)[-2:]).diagonal(offset), 2)


@kernel("aten.unfold.default", layout="row_major")
def unfold(x: ttnn.Tensor, dim: int, size: int, step: int, *, meta: Meta) -> ttnn.Tensor:
    if not len(x.shape):
        return reshaped(x, meta.shape)
    dim %= len(x.shape)
    windows = take_along(x, dim, torch.arange(x.shape[dim]).unfold(0, size, step))
    return permuted(windows, [axis for axis in range(len(windows.shape)) if axis != dim + 1] + [dim + 1])


@kernel("aten.pixel_shuffle.default", layout="row_major")
@clone_aliased_results
def pixel_shuffle(x: ttnn.Tensor, factor: int, *, meta: Meta) -> ttnn.Tensor:
    blocks = reshaped(x, (math.prod(meta.shape[:-2]), factor, factor, *list(x.shape)[-2:]))
    return reshaped(permuted(blocks, (0, 3, 1, 4, 2)), meta.shape)


@kernel("aten.pixel_unshuffle.default", layout="row_major")
@clone_aliased_results
def pixel_unshuffle(x: ttnn.Tensor, factor: int, *, meta: Meta) -> ttnn.Tensor:
    height, width = meta.shape[-2:]
    blocks = reshaped(x, (math.prod(list(x.shape)[:-2]), height, factor, width, factor))
    return reshaped(permuted(blocks, (0, 2, 4, 1, 3)), meta.shape)


@kernel("aten.channel_shuffle.default", layout="row_major")
@clone_aliased_results
def channel_shuffle(x: ttnn.Tensor, groups: int) -> ttnn.Tensor:
    batch, channels, *extent = x.shape
    grouped = reshaped(x, (batch, groups, channels // groups, *extent))
    return reshaped(permuted(grouped, (0, 2, 1, *range(3, len(grouped.shape)))), x.shape)


@kernel("aten.im2col.default", layout="row_major")
@clone_aliased_results
def im2col(
    x: ttnn.Tensor, window: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes, *, meta: Meta
) -> ttnn.Tensor:
    x = padded(x, [(size, size) for size in per_axis(padding, 2)])
    geometry = (tuple(window), tuple(dilation), 0, tuple(stride))
    columns = move_pixels(x, 2, lambda image: functional.unfold(image, *geometry)[:, None])
    return reshaped(columns, meta.shape)


@kernel("aten.col2im.default", layout="row_major")
def col2im(x: ttnn.Tensor, *geometry: Sizes, meta: Meta) -> ttnn.Tensor:
    columns = reshaped(rows(x), [1, *x.shape][-3:])
    return reshaped(ttnn.moreh_fold(columns, None, *(per_axis(sizes, 2) for sizes in geometry)), meta.shape)
