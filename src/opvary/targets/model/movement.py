"""Ops that move values and change none."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opvary.targets.model.api import device_ops, provide, require
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, Layout, MemoryConfig, Shape


def _refuse_uint8(tensor: Tensor, name: str) -> None:
    require(not tensor.on_device or tensor.dtype != DataType.UINT8, f"{name} does not take uint8")


@provide("reshape", on_device=False)
def reshape(
    input_tensor: Tensor,
    shape: Sequence[int],
    padded_shape: Sequence[int] | None = None,
    *,
    memory_config: MemoryConfig | None = None,
    pad_value: float | None = None,
) -> Tensor:
    shape = list(shape)
    if -1 not in shape and math.prod(shape) != input_tensor.logical_volume():
        return _reshape_within_tiles(input_tensor, shape, Shape(padded_shape or shape))
    result = input_tensor.like(input_tensor.host_values.reshape(shape))
    (height, width), (new_height, new_width) = (
        (1, 1, *tensor.shape)[-2:] for tensor in (input_tensor, result)
    )
    same_tiles = height == new_height or height % 32 == new_height % 32 == 0
    if width == new_width and (same_tiles or result.layout != Layout.TILE):
        view = input_tensor.alias(result.shape)
        return view.placed_in(memory_config) if memory_config else view
    if input_tensor.on_device:
        device_ops.append("reshape")
        is_narrow = input_tensor.dtype in (DataType.UINT8, DataType.UINT16)
        require(not is_narrow, f"a reshape that moves data does not take {input_tensor.dtype.value}")
        result.with_padding(input_tensor.padding if pad_value is None else pad_value)
    return result


def _reshape_within_tiles(tensor: Tensor, shape: list[int], padded: Shape) -> Tensor:
    """Give the same tiles another logical shape, which can expose their padding."""
    require(
        tensor.layout == Layout.TILE
        and padded == Shape(shape).in_tiles()
        and padded[-1] == tensor.padded_shape[-1]
        and math.prod(padded) == math.prod(tensor.padded_shape),
        "Attempting to reshape between two shapes with different volumes",
    )
    height, width = (1, 1, *shape)[-2:]
    tiles = tensor.padded_values.reshape(tuple(padded))
    result = tensor.like(tiles[..., :height, :width].reshape(shape))
    hidden = torch.cat([tiles[..., height:, :].flatten(), tiles[..., width:].flatten()])
    return result.with_padding(hidden[hidden.abs().argmax()].item()) if len(hidden) else result


@provide("view", on_device=False)
def view(input_tensor: Tensor, shape: Sequence[int]) -> Tensor:
    require(-1 in shape or math.prod(shape) == input_tensor.logical_volume(), "Invalid arguments to reshape")
    before = len(device_ops)
    result = reshape(input_tensor, shape)
    require(len(device_ops) == before, "a view may change neither the last dimension nor the tiles")
    return result


@provide("squeeze", on_device=False)
def squeeze(input_tensor: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    values = input_tensor.host_values
    if dim is None:
        dim = range(values.ndim)
    dims = [dim] if isinstance(dim, int) else dim
    return reshape(input_tensor, values.squeeze(tuple(dims)).shape)


@provide("unsqueeze", on_device=False)
def unsqueeze(input_tensor: Tensor, dim: int) -> Tensor:
    return reshape(input_tensor, input_tensor.host_values.unsqueeze(dim).shape)


@provide("unsqueeze_to_4D", on_device=False)
def unsqueeze_to_4d(tensor: Tensor) -> Tensor:
    require(len(tensor.shape) <= 4, "the tensor has more than four dimensions")
    return reshape(tensor, (1, 1, 1, 1, *tensor.shape)[-4:])


@provide("fill_implicit_tile_padding")
def fill_implicit_tile_padding(input_tensor: Tensor, fill_value: float) -> Tensor:
    require(input_tensor.layout == Layout.TILE, "only tiles have implicit padding")
    _refuse_uint8(input_tensor, "fill_implicit_tile_padding")
    input_tensor.padding = fill_value  # in place, as in ttnn
    return input_tensor


@provide("clone")
def clone(input: Tensor, *, dtype: DataType | None = None, compute_kernel_config: Any = None) -> Tensor:
    require(dtype in (None, input.dtype) or input.layout == Layout.TILE, "a conversion needs the tile layout")
    return input.like(input.values.clone(), dtype).with_padding(input.padding)


@provide("untilize")
def untilize(input_tensor: Tensor, *, use_multicore: bool = True) -> Tensor:
    return _untilized(input_tensor, input_tensor.values)


@provide("untilize_with_unpadding")
def untilize_with_unpadding(
    input_tensor: Tensor, output_tensor_end: Sequence[int], *, use_multicore: bool = True
) -> Tensor:
    kept = tuple(slice(end + 1) for end in output_tensor_end)
    return _untilized(input_tensor, input_tensor.padded_values[kept])


def _untilized(tensor: Tensor, values: torch.Tensor) -> Tensor:
    require(tensor.layout == Layout.TILE, "only tiles can be untilized")
    return tensor.like(values, DataType.BFLOAT16 if tensor.dtype.is_block else None, Layout.ROW_MAJOR)


@provide("permute")
def permute(input_tensor: Tensor, dims: Sequence[int], *, pad_value: float = 0.0) -> Tensor:
    values = input_tensor.values.permute(tuple(dims))
    is_identity = all(dim % values.ndim == position for position, dim in enumerate(dims))
    return (
        input_tensor.alias() if is_identity else input_tensor.like(values).with_padding(input_tensor.padding)
    )


@provide("transpose")
def transpose(input_tensor: Tensor, dim1: int, dim2: int, *, pad_value: float = 0.0) -> Tensor:
    min_rank = 2 if input_tensor.layout == Layout.TILE else 1
    require(len(input_tensor.shape) >= min_rank, "the tensor has too few dimensions to be transposed")
    values = input_tensor.values.transpose(dim1, dim2)
    if (dim1 - dim2) % max(values.ndim, 1) == 0:
        return input_tensor.alias()
    return input_tensor.like(values).with_padding(input_tensor.padding)


@provide("slice")
def slice_(
    input_tensor: Tensor,
    slice_start: Sequence[int],
    slice_end: Sequence[int],
    slice_step: Sequence[int] | None = None,
    *,
    pad_value: float | None = None,
) -> Tensor:
    steps = slice_step or [1] * len(slice_start)
    require(
        len(input_tensor.shape) == len(slice_start) == len(slice_end) == len(steps),
        "a slice needs one start, end and step for each dimension",
    )
    require(input_tensor.dtype != DataType.BFLOAT8_B or set(steps) == {1}, "bfloat8_b has no strided slice")
    source = input_tensor.host_values
    if source.ndim > 1 and any(end > size for end, size in zip(slice_end, source.shape, strict=True)):
        source = input_tensor.padded_values
    values = source[tuple(map(slice, slice_start, slice_end, steps))]
    if values.shape != tuple(input_tensor.shape):
        _check_tile_cut(input_tensor, slice_start, is_strided=set(steps) != {1})
    if pad_value is None:
        pad_value = _left_in_tiles(input_tensor, slice_start, values.shape) if set(steps) == {1} else 0
    return _with_padding(input_tensor, values, pad_value)


def _check_tile_cut(tensor: Tensor, start: Sequence[int], *, is_strided: bool = False) -> None:
    """Check a slice from `start`, which ttnn takes through rows unless it can copy whole tiles."""
    copies_tiles = len(start) > 1 and not is_strided and not any(first % 32 for first in list(start)[-2:])
    if tensor.layout == Layout.TILE and not copies_tiles:
        tensor.require_tilizable()


def _left_in_tiles(tensor: Tensor, start: Sequence[int], shape: Sequence[int]) -> float:
    """Return what a slice leaves in its padding.

    ttnn copies whole tiles if the slice starts at the edge of one, so the padding holds the elements that follow.
    """
    if tensor.layout != Layout.TILE or 0 in shape or any(first % 32 for first in list(start)[-2:]):
        return 0
    for dim in reversed(range(len(shape))[-2:]):
        following = list(start)
        following[dim] += shape[dim]
        if shape[dim] % 32 and all(first < size for first, size in zip(following, tensor.shape, strict=True)):
            return tensor.host_values[tuple(following)].item()
    return tensor.padding


def _with_padding(tensor: Tensor, values: torch.Tensor, padding: float) -> Tensor:
    """Return `values` as the result of slicing or padding `tensor`, with this tile padding if it is new."""
    result = tensor.alias_or_like(values)
    return result if result.shape == tensor.shape else result.with_padding(padding)


@provide("split")
def split(input_tensor: Tensor, split_size: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    sizes = split_size if isinstance(split_size, int) else list(split_size)
    parts = torch.split(input_tensor.values, sizes, dim)
    require(all(part.shape[dim] for part in parts), "every part of a split must have elements")
    start = [0] * len(input_tensor.shape)
    for part in parts[:-1]:
        start[dim] += part.shape[dim]
        _check_tile_cut(input_tensor, start)
    return [input_tensor.alias_or_like(part) for part in parts]


@provide("chunk")
def chunk(input_tensor: Tensor, chunks: int, dim: int) -> list[Tensor]:
    return [input_tensor.alias_or_like(part) for part in input_tensor.values.chunk(chunks, dim)]


@provide("concat")
def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    require(len({tensor.dtype for tensor in tensors}) == 1, "all tensors must have the same dtype")
    require(len({tensor.layout for tensor in tensors}) == 1, "all tensors must have the same layout")
    require(len({len(tensor.shape) for tensor in tensors}) == 1, "all tensors must have the same rank")
    values = torch.cat([tensor.values for tensor in tensors], dim)
    is_padded = any(tensor.shape[dim] != tensor.padded_shape[dim] for tensor in tensors)
    if is_padded and len(tensors) > 1:  # ttnn then joins them as rows
        tensors[0].require_tilizable()
    return tensors[0].alias_or_like(values)


@provide("stack")
def stack(input_tensors: Sequence[Tensor], dim: int) -> Tensor:
    return concat([unsqueeze(tensor, dim) for tensor in input_tensors], dim)


@provide("repeat")
def repeat(input_tensor: Tensor, repeat_dims: Sequence[int]) -> Tensor:
    repeats = (1,) * (len(input_tensor.shape) - len(repeat_dims)) + tuple(repeat_dims)
    require(repeats, "repeat does not take a tensor with no dimensions")
    if any(times != 1 for times in repeats):
        _refuse_uint8(input_tensor, "repeat")
    return input_tensor.alias_or_like(input_tensor.values.repeat(repeats))


@provide("repeat_interleave")
def repeat_interleave(input_tensor: Tensor, repeats: int, dim: int) -> Tensor:
    require(len(input_tensor.shape) > 1 or repeats == 1, "repeat_interleave needs two dimensions")
    return input_tensor.alias_or_like(input_tensor.values.repeat_interleave(repeats, dim))


@provide("expand", "experimental.broadcast_to")
def expand(input_tensor: Tensor, output_shape: Sequence[int]) -> Tensor:
    values = input_tensor.values.expand(tuple(output_shape))
    if values.numel() != input_tensor.logical_volume():
        _refuse_uint8(input_tensor, "expand")
    return input_tensor.alias_or_like(values.contiguous())


@provide("pad")
def pad(
    input_tensor: Tensor, padding: Sequence[Sequence[int]], value: float, *, use_multicore: bool = True
) -> Tensor:
    require(len(padding) <= len(input_tensor.shape), "there is more padding than there are dimensions")
    require(all(min(sides) >= 0 for sides in padding), "padding cannot be negative")
    require(
        input_tensor.layout != Layout.TILE or not any(before for before, _ in padding),
        "ttnn.pad: on device tile padding does not support front padding",
    )
    sides = [side for pair in reversed(padding) for side in pair]
    values = torch.nn.functional.pad(input_tensor.host_values, sides, value=value)
    if input_tensor.on_device and any(sides):
        _refuse_uint8(input_tensor, "pad")
        input_tensor.with_padding(value)  # ttnn first fills the input's own tiles, in place
    return _with_padding(input_tensor, values, value)


@provide("roll")
def roll(input_tensor: Tensor, shifts: int | Sequence[int], dim: int | Sequence[int] | None = None) -> Tensor:
    values = input_tensor.values
    steps = shifts if isinstance(shifts, int) else tuple(shifts)
    if steps in (0, (0,)):
        return input_tensor.alias()
    if input_tensor.layout == Layout.TILE:
        input_tensor.require_tilizable()
    if dim is None and values.ndim > 1:  # ttnn flattens the tensor first
        _refuse_uint8(input_tensor, "roll")
    dims = dim if dim is None or isinstance(dim, int) else tuple(dim)
    return input_tensor.like(values.roll(steps) if dims is None else values.roll(steps, dims))


@provide("tril")
def tril(input_tensor: Tensor, *, diagonal: int = 0) -> Tensor:
    return _masked(input_tensor, torch.ones(tuple(input_tensor.shape)[-2:]).tril(diagonal))


@provide("triu")
def triu(input_tensor: Tensor, *, diagonal: int = 0) -> Tensor:
    return _masked(input_tensor, torch.ones(tuple(input_tensor.shape)[-2:]).triu(diagonal))


def _masked(tensor: Tensor, mask: torch.Tensor) -> Tensor:
    require(tensor.layout == Layout.TILE, "the tensor must be in the tile layout")
    require(
        tensor.dtype not in (DataType.UINT8, DataType.UINT16),
        f"a triangle of {tensor.dtype.value} is refused",
    )
    return tensor.like(tensor.values.masked_fill(mask == 0, 0))
