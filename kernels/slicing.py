"""Taking parts of a tensor, and putting parts together."""

import ttnn

from opvary import Meta, kernel

from ._movement import cast, is_empty, joined, nothing, repeated, reshaped, resized, sliced


@kernel("aten.slice.Tensor")
def slice_(x: ttnn.Tensor, dim: int, start: int | None, end: int | None, step: int) -> ttnn.Tensor:
    return sliced(x, dim, start, end, step)


@kernel("aten.select.int")
def select(x: ttnn.Tensor, dim: int, index: int, *, meta: Meta) -> ttnn.Tensor:
    return reshaped(sliced(x, dim, index, index + 1 or None), meta.shape)


@kernel("aten.unbind.int")
def unbind(x: ttnn.Tensor, dim: int, *, meta: Meta) -> list[ttnn.Tensor]:
    return [select(x, dim, index, meta=meta) for index in range(x.shape[dim])]


@kernel("aten.select_scatter.default")
def select_scatter(x: ttnn.Tensor, source: ttnn.Tensor, dim: int, index: int) -> ttnn.Tensor:
    index %= x.shape[dim]
    part = reshaped(cast(source, x.dtype), resized(x.shape, dim, 1))
    return joined([sliced(x, dim, 0, index), part, sliced(x, dim, index + 1, None)], dim)


@kernel("aten.cat.default")
def cat(tensors: list[ttnn.Tensor], dim: int, *, meta: Meta) -> ttnn.Tensor:
    if is_empty(meta.shape):
        return ttnn.empty(meta.shape, dtype=meta.dtype, layout=ttnn.TILE_LAYOUT, device=tensors[0].device())
    return joined([cast(part, meta.dtype) for part in tensors if not is_empty(part.shape)], dim)


@kernel("aten.stack.default")
def stack(tensors: list[ttnn.Tensor], dim: int, *, meta: Meta) -> ttnn.Tensor:
    if is_empty(meta.shape):
        return nothing(tensors[0], meta.shape)
    return ttnn.stack([cast(part, meta.dtype) for part in tensors], dim % len(meta.shape))


@kernel("aten.repeat.default")
def repeat(x: ttnn.Tensor, repeats: list[int]) -> ttnn.Tensor:
    return repeated(x, repeats)
