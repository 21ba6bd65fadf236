"""Reading and writing by index, and reordering by a table of positions."""

import math
from collections.abc import Callable, Sequence

import torch
import ttnn

from ._movement import cast, constant, expanded, is_empty, nothing, permuted, reshaped, rows, sliced, tiles

# ttnn.embedding holds a whole row in L1.
_WIDEST_ROW = 2**17


def taken(x: ttnn.Tensor, dim: int, index: ttnn.Tensor | torch.Tensor, count: int = 1) -> ttnn.Tensor:
    """`x` at the flat positions `index` of the `count` dimensions from `dim` on. A torch index is a table."""
    shape = list(x.shape) or [1]
    dim %= len(shape)
    result = [*shape[:dim], *index.shape, *shape[dim + count :]]
    if is_empty(result):
        return nothing(x, result)
    outer, size, inner = blocks(shape, dim, count)
    if isinstance(index, torch.Tensor):
        index = constant(index.reshape(1, -1), ttnn.uint32, x)
    wanted = math.prod(index.shape)
    index = reshaped(rows(cast(index, ttnn.uint32)), (1, wanted))
    if x.dtype == ttnn.bfloat16 and outer * inner <= _WIDEST_ROW:
        if outer == 1:
            return reshaped(ttnn.embedding(index, reshaped(rows(x), (size, inner))), result)
        tail = [inner] if inner > 1 else []
        swap = [1, 0, 2][: 2 + len(tail)]
        table = reshaped(permuted(reshaped(rows(x), (outer, size, *tail)), swap), (size, outer * inner))
        return reshaped(
            permuted(reshaped(ttnn.embedding(index, table), (wanted, outer, *tail)), swap), result
        )
    x, index = reshaped(rows(x), _viewed(outer, size, inner)), spread(index, outer, inner)
    return reshaped(ttnn.gather(x, 1, index), result)


def written(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, values: ttnn.Tensor, count: int = 1, *, add: bool = False
) -> ttnn.Tensor:
    """The converse of `taken`: `values` have as many elements as that would give."""
    if is_empty(values.shape):
        return x
    shape = list(x.shape) or [1]
    outer, size, inner = blocks(shape, dim % len(shape), count)
    index = spread(rows(index), outer, inner)
    values = reshaped(rows(cast(values, x.dtype)), index.shape)
    scatter = ttnn.scatter_add if add else ttnn.scatter
    return reshaped(scatter(reshaped(rows(x), _viewed(outer, size, inner)), 1, index, values), x.shape)


def blocks(shape: Sequence[int], dim: int, count: int) -> tuple[int, int, int]:
    """The number of elements before, within and after `count` dimensions from `dim` on."""
    return math.prod(shape[:dim]), math.prod(shape[dim : dim + count]), math.prod(shape[dim + count :])


def _viewed(outer: int, size: int, inner: int) -> list[int]:
    return [outer, size, inner] if inner > 1 else [outer, size]


def spread(index: ttnn.Tensor, outer: int, inner: int) -> ttnn.Tensor:
    """A list of positions as the index of every element, which gather and scatter take."""
    size = math.prod(index.shape)
    return expanded(reshaped(index, (1, size, 1) if inner > 1 else (1, size)), _viewed(outer, size, inner))


def positions(shape: Sequence[int]) -> torch.Tensor:
    """Each element's flat position. Moving these as torch would gives the table for a kernel."""
    return torch.arange(math.prod(shape), dtype=torch.float64).reshape(list(shape))


def rearranged(x: ttnn.Tensor, table: torch.Tensor) -> ttnn.Tensor:
    """The elements of `x` at the flat positions in `table`, by whole rows where they stay whole."""
    flat, width = table.flatten().long(), x.shape[-1] if len(x.shape) else 1
    if not flat.numel() or torch.equal(flat, torch.arange(math.prod(x.shape))):
        return reshaped(x, table.shape)
    if flat.numel() % width == 0:
        starts = flat[::width] // width
        if torch.equal(flat, (starts[:, None] * width + torch.arange(width)).flatten()):
            return reshaped(taken(x, 0, starts, len(x.shape) - 1), table.shape)
    return taken(x, 0, table, len(x.shape))


def pixels_moved(x: ttnn.Tensor, axes: int, move: Callable[[torch.Tensor], torch.Tensor]) -> ttnn.Tensor:
    """`move` is what torch does to [N, 1, *the last `axes` of x]; every channel of `x` is moved alike."""
    *outer, channels = [1, *x.shape][:-axes]
    batch, extent = math.prod(outer), list(x.shape)[-axes:]
    table = move(positions((batch, 1, *extent)))[:, 0]
    result = [*list(x.shape)[:-axes], *table.shape[1:]]
    if is_empty(result) or torch.equal(table, positions((batch, *extent))):
        return reshaped(x, result)
    pixels = permuted(reshaped(rows(x), (batch, channels, *extent)), (0, *range(2, axes + 2), 1))
    moved = taken(pixels, 0, table, axes + 1)
    return reshaped(permuted(moved, (0, table.ndim, *range(1, table.ndim))), result)


def nonzero_at(x: ttnn.Tensor, count: int) -> ttnn.Tensor:
    """[count, 4] coordinates in `x` as a 4-D tensor.

    As in a compiled graph, the count is fixed beforehand. If ttnn finds another, every coordinate is off by
    the difference, so that the verdict sees it. Where none is expected, the shape shows what ttnn found.
    """
    found, coordinates = ttnn.nonzero(reshaped(rows(x), [1, 1, 1, 1, *x.shape][-4:]))
    if count == 0:
        [[[[marks, *_]]]] = ttnn.to_torch(found).tolist()
        shape = [min(marks, math.prod(x.shape)), 4]
        return ttnn.empty(shape, dtype=ttnn.int32, layout=ttnn.TILE_LAYOUT, device=x.device())
    surplus = ttnn.subtract(reshaped(sliced(cast(found, ttnn.int32), -1, 0, 1), (1, 1)), count)
    coordinates = reshaped(sliced(coordinates, -1, 0, count * 4), (count, 4))
    return ttnn.add(tiles(cast(coordinates, ttnn.int32)), surplus)
