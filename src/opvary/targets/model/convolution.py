"""ttnn's convolutions."""

from collections.abc import Sequence
from typing import Any

import torch

from opvary.arithmetic.compute import Compute, default_compute
from opvary.arithmetic.convolution import Convolution
from opvary.targets.model.api import provide, require
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, Device, Layout, MemoryConfig


@provide("conv2d")
def conv2d(
    *,
    input_tensor: Tensor,
    weight_tensor: Tensor,
    device: Device,
    in_channels: int,
    out_channels: int,
    batch_size: int,
    input_height: int,
    input_width: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    dtype: DataType | None = None,
    bias_tensor: Tensor | None = None,
    compute_config: Compute | None = None,
    memory_config: MemoryConfig | None = None,
    return_output_dim: bool = False,
) -> Any:
    weight = weight_tensor.host_values
    wanted = (out_channels, in_channels // groups, *kernel_size)
    require(tuple(weight.shape) == wanted, f"the weights have shape {list(weight.shape)}, not {list(wanted)}")
    require(input_tensor.shape[-1] == in_channels, "the input must have its channels last")
    require(
        bias_tensor is None or bias_tensor.shape == (1, 1, 1, out_channels), "the bias must be [1, 1, 1, C]"
    )
    image = input_tensor.host_values.reshape(batch_size, input_height, input_width, in_channels)
    sides = padding if len(padding) == 4 else (padding[0], padding[0], padding[1], padding[1])
    bias = None if bias_tensor is None else bias_tensor.host_values
    convolution = Convolution.of(image, weight, bias, stride, sides, dilation, groups)
    compute = compute_config or default_compute("convolution", input_tensor.dtype.value)
    values = convolution.at(torch.arange(convolution.positions), torch.arange(out_channels), compute)
    output = Tensor(values[None, None], dtype or input_tensor.dtype, Layout.TILE)
    return (output, tuple(convolution.windows.shape[1:3])) if return_output_dim else output
