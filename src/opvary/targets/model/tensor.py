"""The `model` target's tensor, its memory configs, and its conversion to and from torch."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any
from weakref import WeakValueDictionary

import torch

from opvary.arithmetic.rounding import to_block_float
from opvary.targets.model.allocator import ALLOCATOR
from opvary.targets.model.api import PROVIDED, NotModelled, device_ops, provide, require
from opvary.targets.model.types import (
    DEVICE,
    DRAM,
    DataType,
    Device,
    Layout,
    MemoryConfig,
    PartlyModelled,
    Shape,
)

# What ttnn picks when from_torch is given no dtype. Note int64: -1 becomes 4294967295.
_INFERRED = {
    torch.bfloat16: DataType.BFLOAT16,
    torch.float16: DataType.BFLOAT16,
    torch.float32: DataType.FLOAT32,
    torch.int64: DataType.UINT32,
    torch.int32: DataType.INT32,
    torch.int16: DataType.UINT16,
    torch.uint8: DataType.UINT8,
    torch.bool: DataType.UINT8,
}
_UNSIGNED_MASKS = {DataType.UINT32: 2**32 - 1, DataType.UINT16: 2**16 - 1}


def _operator(name: str) -> Callable[..., Any]:
    """Return a method that implements a Python operator by calling `ttnn.<name>`."""

    def call(self: Tensor, other: Any) -> Any:
        if name not in PROVIDED:
            raise NotModelled(f"the model has no ttnn.{name}")
        return PROVIDED[name](self, other)

    return call


@dataclass
class _Buffer:
    """The storage that views share. Its values are replaced, never edited, so buffers may share them."""

    values: torch.Tensor
    memory: MemoryConfig | None = None  # None where an op chose it
    padding: float = 0  # one value stands for all that its tiles hold beyond the shape
    sharers: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)
    address: int = 0
    _block: range | None = None

    def allocate(self, elements: int) -> None:
        self._block = ALLOCATOR.allocate(elements * self.values.element_size())
        self.address = self._block.start

    def free(self) -> None:
        if self._block is not None:
            ALLOCATOR.release(self._block)
            self._block = None

    __del__ = free


@dataclass
class _Allocation:
    """Whether a tensor is still allocated. Its aliases share this object."""

    is_live: bool = True


@provide("Tensor")
class Tensor(PartlyModelled):
    """A stand-in for `ttnn.Tensor`, with its values in a torch tensor."""

    def __init__(self, values: torch.Tensor, dtype: DataType, layout: Layout, on_device: bool = True) -> None:
        """Round `values` to the nearest in `dtype`. An op that rounds differently must do so first."""
        if not isinstance(values, torch.Tensor) or not isinstance(layout, Layout):
            raise NotModelled("the model makes tensors only with ttnn.from_torch")
        require(not dtype.is_block or layout == Layout.TILE, f"{dtype.value} needs the tile layout")
        values = to_block_float(values, dtype.value) if dtype.is_block else values.to(dtype.torch_dtype)
        self._buffer = _Buffer(values & _UNSIGNED_MASKS[dtype] if dtype in _UNSIGNED_MASKS else values)
        self._allocations = [_Allocation()]  # its own, then those of the tensors that it is a view of
        self.shape = Shape(values.shape)
        self.dtype = dtype
        self.layout = layout
        self.on_device = on_device
        if on_device:
            self._buffer.allocate(self.volume())

    @property
    def has_padding(self) -> bool:
        return self.layout == Layout.TILE and self.shape != self.shape.in_tiles()

    @property
    def padding(self) -> float:
        return self._buffer.padding

    @padding.setter
    def padding(self, value: float) -> None:
        self._buffer.padding = value

    def with_padding(self, value: float) -> Tensor:
        """Set the tile padding in place, if there is any, and return the tensor."""
        if value != self.padding and self.layout == Layout.TILE:
            self.padding = value
        return self

    @property
    def padded_shape(self) -> Shape:
        return self.shape.in_tiles() if self.layout == Layout.TILE else self.shape

    @property
    def padded_values(self) -> torch.Tensor:
        """The values, including the tile padding."""
        if self.layout != Layout.TILE:
            return self.host_values
        values = torch.atleast_2d(self.host_values)
        sides = (0, -values.shape[-1] % 32, 0, -values.shape[-2] % 32)
        padded = torch.nn.functional.pad(values, sides)
        padding = torch.tensor(self.padding).to(values.dtype)  # `pad` refuses a value that overflows
        padded[..., values.shape[-2] :, :] = padded[..., values.shape[-1] :] = padding
        return padded

    @property
    def host_values(self) -> torch.Tensor:
        """The values, whether the tensor is on the host or on the device."""
        require(self.is_allocated(), "the tensor was deallocated")
        values = self._buffer.values
        return values if values.shape == tuple(self.shape) else values.reshape(tuple(self.shape))

    @property
    def values(self) -> torch.Tensor:
        """The values as a device op reads them. A tensor on the host is refused."""
        require(self.on_device, "the tensor must be on the device")
        return self.host_values

    def require_tilizable(self) -> None:
        """Refuse uint8, for an op that makes tiles out of rows on the device."""
        require(not self.on_device or self.dtype != DataType.UINT8, "ttnn cannot tilize uint8")

    def like(
        self, values: torch.Tensor, dtype: DataType | None = None, layout: Layout | None = None
    ) -> Tensor:
        """Return a new tensor of `values`, by default with this one's dtype, layout and device."""
        return Tensor(values, dtype or self.dtype, layout or self.layout, self.on_device)

    def alias(self, shape: Sequence[int] | None = None) -> Tensor:
        """Return another tensor that shares this buffer.

        As in ttnn, freeing a view frees its base, but freeing the base does not mark the view as freed.
        """
        require(self.is_allocated(), "the tensor was deallocated")
        other = copy.copy(self)
        if shape is not None and self.shape != list(shape):
            other.shape, other._allocations = Shape(shape), [_Allocation(), *self._allocations]
        self._buffer.sharers.update({id(self): self, id(other): other})
        return other

    def alias_or_like(self, values: torch.Tensor) -> Tensor:
        """Return the result of a slice, pad or repeat: an alias if the shape is unchanged, as in ttnn."""
        return self.alias() if self.shape == values.shape else self.like(values)

    def placed_in(self, memory: MemoryConfig) -> Tensor:
        """Return this tensor in `memory`: an alias if it is already there, or else a copy."""
        if memory == self._buffer.memory and not memory.is_sharded():  # shard specs are not modelled
            return self.alias()
        moved = self.like(self.host_values)
        moved._buffer.memory = memory
        return moved.with_padding(self.padding)

    def overwrite(self, values: torch.Tensor) -> Tensor:
        """Replace the values in this tensor's buffer, and return the tensor."""
        require(self.shape == values.shape, "the output tensor must have the result's shape")
        require(self.is_allocated(), "the tensor was deallocated")
        self._buffer.values = Tensor(values, self.dtype, self.layout, on_device=False).host_values
        return self

    def is_allocated(self) -> bool:
        return self._allocations[0].is_live

    def buffer_address(self) -> int:
        require(self.on_device and self.is_allocated(), "the tensor has no buffer on the device")
        return self._buffer.address

    def device(self) -> Device | None:
        return DEVICE if self.on_device else None

    def memory_config(self) -> MemoryConfig:
        return self._buffer.memory or DRAM

    def is_sharded(self) -> bool:
        return False

    def logical_volume(self) -> int:
        return self._buffer.values.numel()

    def volume(self) -> int:
        return math.prod(self.padded_shape)

    def reshape(self, *shape: Any) -> Tensor:
        reshaped: Tensor = PROVIDED["reshape"](self, shape if isinstance(shape[0], int) else shape[0])
        return reshaped

    def cpu(self) -> Tensor:
        return from_device(self)

    def to_torch(self) -> torch.Tensor:
        return to_torch(self)

    def to_torch_with_padded_shape(self) -> torch.Tensor:
        return to_torch(Tensor(self.padded_values, self.dtype, self.layout, on_device=False))

    def to_list(self) -> Any:
        return self.host_values.tolist()

    def item(self) -> Any:
        return self.host_values.item()

    def deallocate(self, force: bool = False) -> None:
        if force or len(self._buffer.sharers) < 2:
            for allocation in self._allocations:
                allocation.is_live = False
            self._buffer.free()

    __hash__ = object.__hash__
    __add__ = __radd__ = _operator("add")
    __sub__ = _operator("subtract")
    __mul__ = __rmul__ = _operator("multiply")
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("rdiv")
    __matmul__ = _operator("matmul")
    __eq__ = _operator("eq")
    __ne__ = _operator("ne")
    __gt__ = _operator("gt")
    __ge__ = _operator("ge")
    __lt__ = _operator("lt")
    __le__ = _operator("le")

    def __getitem__(self, index: Any) -> Tensor:
        device_ops.append("slice")
        return self.alias_or_like(self.values[index])


@provide("from_torch", on_device=False)
def from_torch(
    tensor: torch.Tensor,
    dtype: DataType | None = None,
    *,
    layout: Layout | None = None,
    device: Device | None = None,
    memory_config: MemoryConfig | None = None,
    pad_value: float | None = None,
) -> Tensor:
    require(dtype or tensor.dtype in _INFERRED, f"ttnn has no dtype for {tensor.dtype}")
    dtype = dtype or _INFERRED[tensor.dtype]
    layout = layout or (Layout.TILE if dtype.is_block else Layout.ROW_MAJOR)
    result = Tensor(tensor.detach().clone(), dtype, layout, device is not None)
    result._buffer.memory = memory_config or DRAM
    return result.with_padding(pad_value or 0)


@provide("to_torch", on_device=False)
def to_torch(tensor: Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    default_dtype = torch.float32 if tensor.dtype.is_block else tensor.dtype.torch_dtype
    return tensor.host_values.to(dtype or default_dtype, memory_format=torch.contiguous_format, copy=True)


@provide("from_device", on_device=False)
def from_device(tensor: Tensor) -> Tensor:
    return Tensor(tensor.host_values, tensor.dtype, tensor.layout, on_device=False).with_padding(
        tensor.padding
    )


@provide("copy_host_to_device_tensor", on_device=False)
def copy_host_to_device_tensor(host_tensor: Tensor, device_tensor: Tensor, cq_id: int | None = None) -> None:
    require(device_tensor.on_device and not host_tensor.on_device, "the copy must go from host to device")
    require(host_tensor.dtype == device_tensor.dtype, "the host tensor has a different dtype")
    require(host_tensor.layout == device_tensor.layout, "the host tensor has a different layout")
    device_tensor.overwrite(host_tensor.host_values).with_padding(host_tensor.padding)


@provide("to_device", on_device=False)
def to_device(tensor: Tensor, device: Device, memory_config: MemoryConfig | None = None) -> Tensor:
    memory = memory_config or tensor.memory_config()
    if tensor.on_device:
        return tensor.placed_in(memory)
    placed = Tensor(tensor.host_values, tensor.dtype, tensor.layout).with_padding(tensor.padding)
    placed._buffer.memory = memory
    return placed


@provide("to_layout", on_device=False)
def to_layout(
    tensor: Tensor, layout: Layout, dtype: DataType | None = None, memory_config: MemoryConfig | None = None
) -> Tensor:
    if layout == tensor.layout and dtype in (None, tensor.dtype):
        return tensor.placed_in(memory_config) if memory_config else tensor.alias()
    if tensor.on_device and layout != tensor.layout:
        device_ops.append("to_layout")
        require(len(tensor.shape) < 2 or tensor.shape[-1], "ttnn crashes on a tensor of width 0")
        if layout == Layout.TILE:
            tensor.require_tilizable()
    unpacked = tensor.dtype.is_block and layout == Layout.ROW_MAJOR
    return tensor.like(tensor.host_values, dtype or (DataType.BFLOAT16 if unpacked else None), layout)


@provide("to_memory_config", on_device=False)
def to_memory_config(tensor: Tensor, memory_config: MemoryConfig, dtype: DataType | None = None) -> Tensor:
    require(tensor.on_device, "the tensor must be on the device")
    if dtype not in (None, tensor.dtype):
        tensor = tensor.like(tensor.values, dtype).with_padding(tensor.padding)
    return tensor.placed_in(memory_config)


@provide("sharded_to_interleaved", on_device=False)
def sharded_to_interleaved(input_tensor: Tensor, memory_config: MemoryConfig | None = None) -> Tensor:
    return input_tensor


@provide("is_tensor_storage_on_device", on_device=False)
def is_tensor_storage_on_device(tensor: Tensor) -> bool:
    return tensor.on_device


@provide("deallocate", on_device=False)
def deallocate(tensor: Tensor, force: bool = True) -> None:
    tensor.deallocate(force)


@provide("CoreGrid")
@dataclass(frozen=True, kw_only=True)
class CoreGrid:
    x: int
    y: int

    @property
    def num_cores(self) -> int:
        return self.x * self.y


@provide("ShardStrategy")
class ShardStrategy(Enum):
    HEIGHT = "height_sharded"
    WIDTH = "width_sharded"
    BLOCK = "block_sharded"


provide("ShardOrientation")(Enum("ShardOrientation", "ROW_MAJOR COL_MAJOR"))


@provide("create_sharded_memory_config", on_device=False)
def create_sharded_memory_config(
    shape: Sequence[int],
    core_grid: CoreGrid,
    strategy: ShardStrategy,
    orientation: Enum | None = None,
    use_height_and_width_as_shard_shape: bool = False,
) -> MemoryConfig:
    return MemoryConfig(strategy.value)
