"""Steps that the kernels for data movement share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import ttnn


def rows(x: ttnn.Tensor) -> ttnn.Tensor:
    return ttnn.to_layout(x, ttnn.ROW_MAJOR_LAYOUT)


def tiles(x: ttnn.Tensor) -> ttnn.Tensor:
    return ttnn.to_layout(x, ttnn.TILE_LAYOUT)


def cast(x: ttnn.Tensor, dtype: Any) -> ttnn.Tensor:
    return x if x.dtype == dtype else ttnn.typecast(tiles(x), dtype)


def unblocked(x: ttnn.Tensor) -> ttnn.Tensor:
    """For a kernel's own steps. In a block float, each would lose the values beside a large one."""
    return cast(x, ttnn.bfloat16) if x.dtype in (ttnn.bfloat8_b, ttnn.bfloat4_b) else x


def is_empty(shape: Sequence[int]) -> bool:
    return math.prod(shape) == 0


def nothing(like: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    """A result without elements, which ttnn's ops do not make."""
    return ttnn.empty(list(shape), dtype=like.dtype, layout=like.layout, device=like.device())


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    sizes = list(shape)
    sizes[dim] = size
    return sizes


def reshaped(x: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    if list(x.shape) == list(shape):
        return x
    return nothing(x, shape) if is_empty(shape) else ttnn.reshape(x, list(shape))


def permuted(x: ttnn.Tensor, dims: Sequence[int]) -> ttnn.Tensor:
    dims = [dim % len(dims) for dim in dims]
    if dims == sorted(dims):
        return x
    return nothing(x, [x.shape[dim] for dim in dims]) if is_empty(x.shape) else ttnn.permute(x, dims)


def sliced(x: ttnn.Tensor, dim: int, start: int | None, end: int | None, step: int = 1) -> ttnn.Tensor:
    """`x[start:end:step]` along `dim`."""
    shape, rank = list(x.shape), len(x.shape)
    kept = range(shape[dim])[start:end:step]
    if is_empty(wanted := resized(shape, dim, len(kept))):
        return nothing(x, wanted)
    starts, ends = resized([0] * rank, dim, kept[0]), resized(shape, dim, kept[-1] + 1)
    if len(kept) == 1 or step == 1:
        return ttnn.slice(x, starts, ends)
    return ttnn.slice(
        rows(x) if x.dtype in (ttnn.bfloat8_b, ttnn.bfloat4_b) else x,
        starts,
        ends,
        resized([1] * rank, dim, step),
    )


def joined(parts: Sequence[ttnn.Tensor], dim: int) -> ttnn.Tensor:
    """Parts without elements are left out, as torch lets `[0]` stand beside any shape."""
    kept = [part for part in parts if not is_empty(part.shape)] or [parts[0]]
    if len({(part.layout, part.dtype) for part in kept}) > 1:
        dtype = kept[0].dtype
        kept = [tiles(cast(part, dtype)) for part in kept]
    return ttnn.concat(kept, dim % len(kept[0].shape)) if len(kept) > 1 else kept[0]


def repeated(x: ttnn.Tensor, repeats: Sequence[int]) -> ttnn.Tensor:
    shape = [1] * (len(repeats) - len(x.shape)) + list(x.shape)
    if is_empty(wanted := [size * times for size, times in zip(shape, repeats, strict=True)]):
        return nothing(x, wanted)
    return ttnn.repeat(reshaped(x, shape), list(repeats)) if repeats else x


def expanded(x: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    if is_empty(shape):
        return nothing(x, shape)
    x = reshaped(x, [1] * (len(shape) - len(x.shape)) + list(x.shape))
    return x if list(x.shape) == list(shape) else ttnn.expand(x, list(shape))


def channels_last(x: ttnn.Tensor, multiple: int = 32) -> ttnn.Tensor:
    """[N, H, W, C] in rows, from [N, C, H, W] or [C, H, W]. Zeros fill C up to a multiple."""
    image = permuted(reshaped(rows(x), [1, *x.shape][-4:]), (0, 2, 3, 1))
    return padded(image, [(0, -image.shape[-1] % multiple)])


def channels_first(y: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    """The tensor of this torch shape, from the result of one of ttnn's image ops."""
    batch, channels, height, width = [1, *shape][-4:]
    y = rows(ttnn.to_memory_config(y, ttnn.DRAM_MEMORY_CONFIG))
    if y.shape[-1] != channels:
        y = sliced(y, -1, 0, channels)
    return reshaped(permuted(reshaped(y, (batch, height, width, channels)), (0, 3, 1, 2)), shape)


def per_axis(sizes: Sequence[int] | int, count: int) -> list[int]:
    """torch lets one size stand for every axis."""
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * count if len(sizes) == 1 else sizes


def constant(values: torch.Tensor, dtype: Any, beside: ttnn.Tensor, layout: Any = None) -> ttnn.Tensor:
    """A table that depends on shapes and arguments alone, on the device of `beside`. In rows by default."""
    layout = layout or ttnn.ROW_MAJOR_LAYOUT
    values = values if values.is_floating_point() else values.int()
    return ttnn.from_torch(values.contiguous(), dtype=dtype, layout=layout, device=beside.device())


def filled(like: ttnn.Tensor, shape: Sequence[int], value: float) -> ttnn.Tensor:
    value = int(value) if like.dtype == ttnn.int32 else float(value)
    return ttnn.full(list(shape), value, dtype=like.dtype, layout=like.layout, device=like.device())


def padded(x: ttnn.Tensor, sides: Sequence[tuple[int, int]], value: float = 0) -> ttnn.Tensor:
    """`sides` are for the last dimensions, in their order. A negative side cuts."""
    sides = [(0, 0)] * (len(x.shape) - len(sides)) + list(sides)
    for dim, (before, after) in enumerate(sides):
        if min(before, after) < 0:
            x = sliced(x, dim, max(-before, 0), after if after < 0 else None)
    sides = [(max(before, 0), max(after, 0)) for before, after in sides]
    shape = [size + sum(pair) for size, pair in zip(x.shape, sides, strict=True)]
    if shape == list(x.shape) or is_empty(shape):
        return reshaped(x, shape)
    if is_empty(x.shape):
        return filled(x, shape, value)
    x = rows(x) if any(before for before, _ in sides) else x  # tiles grow only at their end
    for dim in range(len(sides) - 3 if len(sides) > 4 else 0):  # ttnn.pad does not reach these
        ends = [filled(x, resized(x.shape, dim, size), value) if size else None for size in sides[dim]]
        x, sides[dim] = joined([part for part in (ends[0], x, ends[1]) if part is not None], dim), (0, 0)
    return ttnn.pad(x, sides, value) if any(map(any, sides)) else x
