"""Making tensors and writing into them. Random ones have ttnn's distributions, but not its streams."""

from collections.abc import Sequence

import torch

from opvary.ops.compute import Compute
from opvary.targets.model.api import device_ops, provide, require
from opvary.targets.model.elementwise import float_values
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, Device, Layout, MemoryConfig

# Fresh device memory holds whatever was there, so a kernel that reads it must not pass by luck.
_UNINITIALIZED_VALUE = 77


@provide("full", on_device=False, into="optional_tensor")
def full(
    shape: Sequence[int],
    fill_value: float,
    dtype: DataType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    """Return a filled tensor. ttnn fills it on the host and uploads it, so this is not a device op."""
    values = torch.tensor(fill_value, dtype=torch.float64).expand(tuple(shape)).contiguous()
    result = Tensor(values, dtype or DataType.BFLOAT16, layout or Layout.ROW_MAJOR, device is not None)
    return result.with_padding(fill_value)


@provide("full_like", on_device=False, into="optional_tensor")
def full_like(
    tensor: Tensor,
    fill_value: float,
    dtype: DataType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    if tensor.on_device and tensor.layout == Layout.TILE and dtype in (None, tensor.dtype):
        device_ops.append("fill")
    return full(
        tensor.shape, fill_value, dtype or tensor.dtype, layout or tensor.layout, device or tensor.device()
    )


def _provide_constant(name: str, value: int) -> None:
    """Register `ttnn.<name>` and `ttnn.<name>_like`, which fill a tensor with `value`."""

    @provide(name, on_device=False)
    def from_shape(
        shape: Sequence[int],
        dtype: DataType | None = None,
        layout: Layout | None = None,
        device: Device | None = None,
        memory_config: MemoryConfig | None = None,
    ) -> Tensor:
        return full(shape, value, dtype, layout, device)

    @provide(f"{name}_like", on_device=False)
    def from_tensor(
        tensor: Tensor,
        dtype: DataType | None = None,
        layout: Layout | None = None,
        device: Device | None = None,
        memory_config: MemoryConfig | None = None,
    ) -> Tensor:
        return full_like(tensor, value, dtype, layout, device)


for _name, _value in {"zeros": 0, "ones": 1, "empty": _UNINITIALIZED_VALUE}.items():
    _provide_constant(_name, _value)


@provide("fill", into="output_tensor")
def fill(input_tensor: Tensor, fill_value: float) -> Tensor:
    values = torch.full_like(input_tensor.values, fill_value, dtype=torch.float64)
    return input_tensor.like(values).with_padding(fill_value)


@provide("arange", on_device=False)
def arange(
    start: int = 0,
    end: int | None = None,
    step: int = 1,
    *,
    dtype: DataType = DataType.BFLOAT16,
    device: Device | None = None,
    memory_config: MemoryConfig | None = None,
    layout: Layout = Layout.ROW_MAJOR,
) -> Tensor:
    steps = range(start) if end is None else range(start, end, step)  # like ttnn, it takes only integers
    return Tensor(torch.arange(len(steps)) * steps.step + steps.start, dtype, layout, device is not None)


@provide("copy")
def copy(input_a: Tensor, input_b: Tensor) -> Tensor:
    require(input_a.shape == input_b.shape, "copy needs tensors of one shape")
    require(input_a.layout == input_b.layout, "copy needs tensors of one layout")
    return input_b.overwrite(input_a.values).with_padding(input_a.padding)


def _generator(seed: int | None) -> torch.Generator | None:
    """Return a generator for `seed`, or None for 0, which in ttnn gives new numbers on each call."""
    return torch.Generator().manual_seed(seed) if seed else None


def _draw_uniform(shape: Sequence[int], low: float, high: float, seed: int) -> torch.Tensor:
    require(low < high, "the lower bound must be below the upper one")
    return torch.empty(tuple(shape)).uniform_(low, high, generator=_generator(seed))


@provide("rand")
def rand(
    shape: Sequence[int],
    device: Device,
    *,
    dtype: DataType = DataType.BFLOAT16,
    layout: Layout = Layout.TILE,
    low: float = 0.0,
    high: float = 1.0,
    seed: int = 0,
) -> Tensor:
    return Tensor(_draw_uniform(shape, low, high, seed), dtype, layout)


@provide("randn")
def randn(
    shape: Sequence[int],
    device: Device,
    *,
    dtype: DataType = DataType.BFLOAT16,
    layout: Layout = Layout.TILE,
    compute_kernel_config: Compute | None = None,
    seed: int | None = None,
) -> Tensor:
    return Tensor(torch.randn(tuple(shape), generator=_generator(seed)), dtype, layout)


@provide("uniform")
def uniform(input: Tensor, low: float = 0.0, high: float = 1.0, /, seed: int = 0) -> Tensor:
    return input.overwrite(_draw_uniform(float_values(input, "uniform").shape, low, high, seed))


@provide("bernoulli")
def bernoulli(input: Tensor, seed: int = 0, *, dtype: DataType | None = None) -> Tensor:
    drawn = _draw_uniform(input.shape, 0, 1, seed) < float_values(input, "bernoulli")
    return input.like(drawn, dtype or DataType.FLOAT32)


@provide("experimental.dropout")
def dropout(input_tensor: Tensor, probability: float, scale: float, seed: int) -> Tensor:
    kept = _draw_uniform(input_tensor.shape, 0, 1, seed) >= probability
    return input_tensor.like(torch.where(kept, float_values(input_tensor, "dropout") * scale, 0))
