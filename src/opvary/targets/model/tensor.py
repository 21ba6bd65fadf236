"""The stand-in's tensor, and its way to and from torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opvary.arithmetic.rounding import to_bfloat8_b
from opvary.targets.model.api import PROVIDED, NotModelled, device_ops, provide, require
from opvary.targets.model.types import DEVICE, DRAM, DataType, Device, Layout, MemoryConfig, Partial, Shape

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
    def call(self: Tensor, other: Any) -> Any:
        if name not in PROVIDED:
            raise NotModelled(f"the model has no ttnn.{name}")
        return PROVIDED[name](self, other)

    return call


@provide("Tensor")
class Tensor(Partial):
    def __init__(self, values: torch.Tensor, dtype: DataType, layout: Layout, on_device: bool = True) -> None:
        """Rounds `values` to `dtype`, to nearest; an op that rounds otherwise does so first."""
        if not isinstance(values, torch.Tensor) or not isinstance(layout, Layout):
            raise NotModelled("the model makes tensors only with ttnn.from_torch")
        require(dtype != DataType.BFLOAT8_B or layout == Layout.TILE, "bfloat8_b needs the tile layout")
        values = to_bfloat8_b(values) if dtype == DataType.BFLOAT8_B else values.to(dtype.holder)
        self._values: torch.Tensor | None = (
            values & _UNSIGNED_MASKS[dtype] if dtype in _UNSIGNED_MASKS else values
        )
        self.shape = Shape(values.shape)
        self.dtype = dtype
        self.layout = layout
        self.on_device = on_device
        self.padding: float = 0  # what its tiles hold beyond its shape

    @property
    def padded_shape(self) -> Shape:
        return self.shape.in_tiles() if self.layout == Layout.TILE else self.shape

    @property
    def padded_values(self) -> torch.Tensor:
        """With the padding of its tiles."""
        if self.layout != Layout.TILE:
            return self.host_values
        values = torch.atleast_2d(self.host_values)
        sides = (0, -values.shape[-1] % 32, 0, -values.shape[-2] % 32)
        return torch.nn.functional.pad(values, sides, value=self.padding)

    @property
    def host_values(self) -> torch.Tensor:
        if self._values is None:
            raise RuntimeError("the tensor was deallocated")
        return self._values

    @property
    def values(self) -> torch.Tensor:
        """For a device op, which refuses a tensor that is on the host."""
        require(self.on_device, "the tensor must be on the device")
        return self.host_values

    def like(
        self, values: torch.Tensor, dtype: DataType | None = None, layout: Layout | None = None
    ) -> Tensor:
        """A tensor in the same place that holds these values."""
        return Tensor(values, dtype or self.dtype, layout or self.layout, self.on_device)

    def device(self) -> Device | None:
        return DEVICE if self.on_device else None

    def memory_config(self) -> MemoryConfig:
        return DRAM

    def is_sharded(self) -> bool:
        return False

    def logical_volume(self) -> int:
        return self.host_values.numel()

    def cpu(self) -> Tensor:
        return from_device(self)

    def to_torch(self) -> torch.Tensor:
        return to_torch(self)

    def to_list(self) -> Any:
        return self.host_values.tolist()

    def item(self) -> Any:
        return self.host_values.item()

    def deallocate(self, force: bool = False) -> None:
        self._values = None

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
        return self.like(self.values[index])


@provide("from_torch", on_device=False)
def from_torch(
    tensor: torch.Tensor,
    dtype: DataType | None = None,
    *,
    layout: Layout | None = None,
    device: Device | None = None,
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    require(dtype or tensor.dtype in _INFERRED, f"ttnn has no dtype for {tensor.dtype}")
    dtype = dtype or _INFERRED[tensor.dtype]
    layout = layout or (Layout.TILE if dtype == DataType.BFLOAT8_B else Layout.ROW_MAJOR)
    return Tensor(tensor.detach().clone(), dtype, layout, device is not None)


@provide("to_torch", on_device=False)
def to_torch(tensor: Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    native = torch.float32 if tensor.dtype == DataType.BFLOAT8_B else tensor.dtype.holder
    return tensor.host_values.to(dtype or native, memory_format=torch.contiguous_format, copy=True)


@provide("from_device", on_device=False)
def from_device(tensor: Tensor) -> Tensor:
    return Tensor(tensor.host_values, tensor.dtype, tensor.layout, on_device=False)


@provide("to_device", on_device=False)
def to_device(tensor: Tensor, device: Device, memory_config: MemoryConfig | None = None) -> Tensor:
    return Tensor(tensor.host_values, tensor.dtype, tensor.layout)


@provide("to_layout", on_device=False)
def to_layout(
    tensor: Tensor, layout: Layout, dtype: DataType | None = None, memory_config: MemoryConfig | None = None
) -> Tensor:
    if tensor.on_device and layout != tensor.layout:
        device_ops.append("to_layout")
    unpacked = tensor.dtype == DataType.BFLOAT8_B and layout == Layout.ROW_MAJOR
    return tensor.like(tensor.host_values, dtype or (DataType.BFLOAT16 if unpacked else None), layout)


@provide("to_memory_config", on_device=False)
def to_memory_config(tensor: Tensor, memory_config: MemoryConfig, dtype: DataType | None = None) -> Tensor:
    return tensor.like(tensor.values, dtype)


@provide("sharded_to_interleaved", on_device=False)
def sharded_to_interleaved(input_tensor: Tensor, memory_config: MemoryConfig | None = None) -> Tensor:
    return input_tensor


@provide("is_tensor_storage_on_device", on_device=False)
def is_tensor_storage_on_device(tensor: Tensor) -> bool:
    return tensor.on_device


@provide("deallocate", on_device=False)
def deallocate(tensor: Tensor, force: bool = True) -> None:
    tensor.deallocate()
