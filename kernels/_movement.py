"""Helpers for changing a tensor's layout, dtype and shape, including the edge cases that ttnn refuses."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import ttnn


def rows(x: ttnn.Tensor) -> ttnn.Tensor:
    """Convert `x` to the row-major layout."""
    return ttnn.to_layout(x, ttnn.ROW_MAJOR_LAYOUT)


def tiles(x: ttnn.Tensor) -> ttnn.Tensor:
    """Convert `x` to the tile layout."""
    return ttnn.to_layout(x, ttnn.TILE_LAYOUT)


def cast(x: ttnn.Tensor, dtype: Any) -> ttnn.Tensor:
    return x if x.dtype == dtype else ttnn.typecast(tiles(x), dtype)


def widen_block_float(x: ttnn.Tensor) -> ttnn.Tensor:
    """Cast a block float to bfloat16, and return any other tensor unchanged.

    In a block float, each intermediate step of a kernel would lose the small values next to a large one.
    """
    return cast(x, ttnn.bfloat16) if x.dtype in (ttnn.bfloat8_b, ttnn.bfloat4_b) else x


def is_empty(shape: Sequence[int]) -> bool:
    return math.prod(shape) == 0


def empty_result(like: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    """Return a tensor of a `shape` with no elements, which ttnn's ops cannot produce."""
    return ttnn.empty(list(shape), dtype=like.dtype, layout=like.layout, device=like.device())


def with_size(shape: Sequence[int], dim: int, size: int) -> list[int]:
    """Return `shape` with dimension `dim` set to `size`."""
    sizes = list(shape)
    sizes[dim] = size
    return sizes


def reshaped(x: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    """Reshape `x`, with no ttnn call if it already has this shape."""
    if list(x.shape) == list(shape):
        return x
    return empty_result(x, shape) if is_empty(shape) else ttnn.reshape(x, list(shape))


def permuted(x: ttnn.Tensor, dims: Sequence[int]) -> ttnn.Tensor:
    """Permute `x`, with no ttnn call if the order does not change."""
    dims = [dim % len(dims) for dim in dims]
    if dims == sorted(dims):
        return x
    return empty_result(x, [x.shape[dim] for dim in dims]) if is_empty(x.shape) else ttnn.permute(x, dims)


def sliced(x: ttnn.Tensor, dim: int, start: int | None, end: int | None, step: int = 1) -> ttnn.Tensor:
    """Return `x[start:end:step]` along `dim`."""
    shape, rank = list(x.shape), len(x.shape)
    kept = range(shape[dim])[start:end:step]
    if is_empty(wanted := with_size(shape, dim, len(kept))):
        return empty_result(x, wanted)
    starts, ends = with_size([0] * rank, dim, kept[0]), with_size(shape, dim, kept[-1] + 1)
    if len(kept) == 1 or step == 1:
        return ttnn.slice(x, starts, ends)
    return ttnn.slice(
        rows(x) if x.dtype in (ttnn.bfloat8_b, ttnn.bfloat4_b) else x,
        starts,
        ends,
        with_size([1] * rank, dim, step),
    )


def joined(parts: Sequence[ttnn.Tensor], dim: int) -> ttnn.Tensor:
    """Concatenate `parts` along `dim`.

    Empty parts are skipped, because torch accepts a tensor of shape [0] next to any other.
    """
    kept = [part for part in parts if not is_empty(part.shape)] or [parts[0]]
    if len({(part.layout, part.dtype) for part in kept}) > 1:
        dtype = kept[0].dtype
        kept = [tiles(cast(part, dtype)) for part in kept]
    return ttnn.concat(kept, dim % len(kept[0].shape)) if len(kept) > 1 else kept[0]


def repeated(x: ttnn.Tensor, repeats: Sequence[int]) -> ttnn.Tensor:
    """Repeat `x` like `torch.Tensor.repeat`."""
    shape = [1] * (len(repeats) - len(x.shape)) + list(x.shape)
    if is_empty(wanted := [size * times for size, times in zip(shape, repeats, strict=True)]):
        return empty_result(x, wanted)
    return ttnn.repeat(reshaped(x, shape), list(repeats)) if repeats else x


def expanded(x: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    """Broadcast `x` to `shape` with `ttnn.expand`."""
    if is_empty(shape):
        return empty_result(x, shape)
    x = reshaped(x, [1] * (len(shape) - len(x.shape)) + list(x.shape))
    return x if list(x.shape) == list(shape) else ttnn.expand(x, list(shape))


def channels_last(x: ttnn.Tensor, multiple: int = 32) -> ttnn.Tensor:
    """Convert [N, C, H, W] or [C, H, W] to row-major [N, H, W, C], with C zero-padded to a `multiple`."""
    image = permuted(reshaped(rows(x), [1, *x.shape][-4:]), (0, 2, 3, 1))
    return padded(image, [(0, -image.shape[-1] % multiple)])


def channels_first(y: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    """Convert the channels-last output of a ttnn image op to a tensor of the torch `shape`."""
    batch, channels, height, width = [1, *shape][-4:]
    y = rows(ttnn.to_memory_config(y, ttnn.DRAM_MEMORY_CONFIG))
    if y.shape[-1] != channels:
        y = sliced(y, -1, 0, channels)
    return reshaped(permuted(reshaped(y, (batch, height, width, channels)), (0, 3, 1, 2)), shape)


def per_axis(sizes: Sequence[int] | int, count: int) -> list[int]:
    """Return one size for each of `count` axes. As in torch, a single size applies to all."""
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * count if len(sizes) == 1 else sizes


def constant(values: torch.Tensor, dtype: Any, like: ttnn.Tensor, layout: Any = None) -> ttnn.Tensor:
    """Upload `values` to the device of `like`, in the row-major layout by default.

    The values must depend only on shapes and scalar arguments, never on a tensor's data.
    """
    layout = layout or ttnn.ROW_MAJOR_LAYOUT
    values = values if values.is_floating_point() else values.int()
    return ttnn.from_torch(values.contiguous(), dtype=dtype, layout=layout, device=like.device())


def full_like(like: ttnn.Tensor, shape: Sequence[int], value: float) -> ttnn.Tensor:
    """Return a tensor of `shape` filled with `value`, with the dtype, layout and device of `like`."""
    value = int(value) if like.dtype == ttnn.int32 else float(value)
    return ttnn.full(list(shape), value, dtype=like.dtype, layout=like.layout, device=like.device())


def padded(x: ttnn.Tensor, sides: Sequence[tuple[int, int]], value: float = 0) -> ttnn.Tensor:
    """Pad the last dimensions of `x` by the (before, after) pairs in `sides`. Negative amounts crop."""
    sides = [(0, 0)] * (len(x.shape) - len(sides)) + list(sides)
    for dim, (before, after) in enumerate(sides):
        if min(before, after) < 0:
            x = sliced(x, dim, max(-before, 0), after if after < 0 else None)
    sides = [(max(before, 0), max(after, 0)) for before, after in sides]
    shape = [size + sum(pair) for size, pair in zip(x.shape, sides, strict=True)]
    if shape == list(x.shape) or is_empty(shape):
        return reshaped(x, shape)
    if is_empty(x.shape):
        return full_like(x, shape, value)
    x = rows(x) if any(before for before, _ in sides) else x  # ttnn pads tiles only at the end
    for dim in range(len(sides) - 3 if len(sides) > 4 else 0):  # ttnn.pad cannot pad these outer dimensions
        ends = [full_like(x, with_size(x.shape, dim, size), value) if size else None for size in sides[dim]]
        x, sides[dim] = joined([part for part in (ends[0], x, ends[1]) if part is not None], dim), (0, 0)
    return ttnn.pad(x, sides, value) if any(map(any, sides)) else x
