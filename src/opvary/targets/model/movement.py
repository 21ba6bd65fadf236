"""Ops that move values and change none."""

from collections.abc import Sequence

from opvary.targets.model.api import device_ops, provide
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import Layout, MemoryConfig


@provide("reshape", on_device=False)
def reshape(
    input_tensor: Tensor, shape: Sequence[int], *, memory_config: MemoryConfig | None = None
) -> Tensor:
    result = input_tensor.like(input_tensor.host_values.reshape(tuple(shape)))
    (height, width), (new_height, new_width) = ((1, 1, *it.shape)[-2:] for it in (input_tensor, result))
    same_tiles = height == new_height or height % 32 == new_height % 32 == 0
    if input_tensor.on_device and not (width == new_width and (same_tiles or result.layout != Layout.TILE)):
        device_ops.append("reshape")
    return result


@provide("permute")
def permute(
    input_tensor: Tensor, dims: Sequence[int], *, memory_config: MemoryConfig | None = None
) -> Tensor:
    return input_tensor.like(input_tensor.values.permute(tuple(dims)))
