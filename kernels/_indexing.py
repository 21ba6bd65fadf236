"""Reading and writing by index, and reordering by a table of positions."""

import math
from collections.abc import Callable, Sequence

import torch
import ttnn

from ._movement import (
    cast,
    constant,
    empty_result,
    expanded,
    is_empty,
    permuted,
    reshaped,
    rows,
    sliced,
    tiles,
)

# ttnn.embedding holds a whole row in L1.
_MAX_EMBEDDING_WIDTH = 2**17


def take_along(x: ttnn.Tensor, dim: int, index: ttnn.Tensor | torch.Tensor, count: int = 1) -> ttnn.Tensor:
    """Select the elements of `x` at `index`, like `torch.index_select`.

    The `count` dimensions from `dim` on are treated as one flat dimension. A torch `index` is uploaded as a
    constant.
    """
    shape = list(x.shape)
    dim %= max(len(shape), 1)
    result_shape = [*shape[:dim], *index.shape, *shape[dim + count :]]
    if is_empty(result_shape):
        return empty_result(x, result_shape)
    outer, size, inner = _split_sizes(shape, dim, count)
    if isinstance(index, torch.Tensor):
        index = constant(index.reshape(1, -1), ttnn.uint32, x)
    num_indices = math.prod(index.shape)
    index = reshaped(rows(cast(index, ttnn.uint32)), (1, num_indices))
    if x.dtype == ttnn.bfloat16 and outer * inner <= _MAX_EMBEDDING_WIDTH:
        if outer == 1:
            return reshaped(ttnn.embedding(index, reshaped(rows(x), (size, inner))), result_shape)
        tail = [inner] if inner > 1 else []
        swap = [1, 0, 2][: 2 + len(tail)]
        table = reshaped(permuted(reshaped(rows(x), (outer, size, *tail)), swap), (size, outer * inner))
        return reshaped(
            permuted(reshaped(ttnn.embedding(index, table), (num_indices, outer, *tail)), swap), result_shape
        )
    x, index = reshaped(rows(x), _collapsed_shape(outer, size, inner)), _expand_index(index, outer, inner)
    return reshaped(ttnn.gather(x, 1, index), result_shape)


def put_along(
    x: ttnn.Tensor, dim: int, index: ttnn.Tensor, values: ttnn.Tensor, count: int = 1, *, add: bool = False
) -> ttnn.Tensor:
    """Return `x` with `values` written, or added, at `index`.

    This is the inverse of `take_along`, and `values` has as many elements as that would return.
    """
    if is_empty(values.shape):
        return x
    shape = list(x.shape) or [1]
    outer, size, inner = _split_sizes(shape, dim % len(shape), count)
    index = _expand_index(rows(index), outer, inner)
    values = reshaped(rows(cast(values, x.dtype)), index.shape)
    scatter = ttnn.scatter_add if add else ttnn.scatter
    return reshaped(
        scatter(reshaped(rows(x), _collapsed_shape(outer, size, inner)), 1, index, values), x.shape
    )


def _split_sizes(shape: Sequence[int], dim: int, count: int) -> tuple[int, int, int]:
    """Return the number of elements before, within and after the `count` dimensions from `dim` on."""
    return math.prod(shape[:dim]), math.prod(shape[dim : dim + count]), math.prod(shape[dim + count :])


def _collapsed_shape(outer: int, size: int, inner: int) -> list[int]:
    """Return [outer, size, inner], without the last dimension if it is 1."""
    return [outer, size, inner] if inner > 1 else [outer, size]


def _expand_index(index: ttnn.Tensor, outer: int, inner: int) -> ttnn.Tensor:
    """Expand a list of positions to one index for each element, as gather and scatter require."""
    size = math.prod(index.shape)
    return expanded(
        reshaped(index, (1, size, 1) if inner > 1 else (1, size)), _collapsed_shape(outer, size, inner)
    )


def flat_positions(shape: Sequence[int]) -> torch.Tensor:
    """Return a torch tensor that holds each element's flat position.

    Applying a torch op to it gives the table of positions from which a kernel gathers.
    """
    return torch.arange(math.prod(shape), dtype=torch.float64).reshape(list(shape))


def gather_flat(x: ttnn.Tensor, table: torch.Tensor) -> ttnn.Tensor:
    """Return the elements of `x` at the flat positions in `table`, moving whole rows if possible."""
    flat, width = table.flatten().long(), x.shape[-1] if len(x.shape) else 1
    if not flat.numel() or torch.equal(flat, torch.arange(math.prod(x.shape))):
        return reshaped(x, table.shape)
    if flat.numel() % width == 0:
        starts = flat[::width] // width
        if torch.equal(flat, (starts[:, None] * width + torch.arange(width)).flatten()):
            return reshaped(take_along(x, 0, starts, len(x.shape) - 1), table.shape)
    return take_along(x, 0, table, len(x.shape))


def move_pixels(x: ttnn.Tensor, axes: int, move: Callable[[torch.Tensor], torch.Tensor]) -> ttnn.Tensor:
    """Rearrange the last `axes` dimensions of `x` as `move` does, alike in every channel.

    `move` is a torch function of a tensor of shape [N, 1, *the last `axes` dimensions of x].
    """
    *outer, channels = [1, *x.shape][:-axes]
    batch, extent = math.prod(outer), list(x.shape)[-axes:]
    table = move(flat_positions((batch, 1, *extent)))[:, 0]
    result = [*list(x.shape)[:-axes], *table.shape[1:]]
    if is_empty(result) or torch.equal(table, flat_positions((batch, *extent))):
        return reshaped(x, result)
    pixels = permuted(reshaped(rows(x), (batch, channels, *extent)), (0, *range(2, axes + 2), 1))
    moved = take_along(pixels, 0, table, axes + 1)
    return reshaped(permuted(moved, (0, table.ndim, *range(1, table.ndim))), result)


def nonzero_coordinates(x: ttnn.Tensor, count: int) -> ttnn.Tensor:
    """Return the [count, 4] coordinates of the nonzero elements of `x`, viewed as a 4-D tensor.

    As in a compiled graph, `count` is fixed beforehand. If ttnn finds another number, the difference is added
    to every coordinate, so that the case fails. If `count` is 0, the result's shape shows how many ttnn
    found.
    """
    found_count, coordinates = ttnn.nonzero(reshaped(rows(x), [1, 1, 1, 1, *x.shape][-4:]))
    if count == 0:
        [[[[num_found, *_]]]] = ttnn.to_torch(found_count).tolist()
        shape = [min(num_found, math.prod(x.shape)), 4]
        return ttnn.empty(shape, dtype=ttnn.int32, layout=ttnn.TILE_LAYOUT, device=x.device())
    surplus = ttnn.subtract(reshaped(sliced(cast(found_count, ttnn.int32), -1, 0, 1), (1, 1)), count)
    coordinates = reshaped(sliced(coordinates, -1, 0, count * 4), (count, 4))
    return ttnn.add(tiles(cast(coordinates, ttnn.int32)), surplus)
