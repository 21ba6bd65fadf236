"""ttnn's convolutions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import pad

from opvary.arithmetic.convolution import Convolution
from opvary.arithmetic.matmul import matmul
from opvary.ops.compute import Compute
from opvary.targets.model.api import NotModelled, provide, require
from opvary.targets.model.packing import packed
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, Device, Layout, default_compute


def _sides(padding: Sequence[int]) -> Sequence[int]:
    """Return the padding as (top, bottom, left, right)."""
    return padding if len(padding) == 4 else (padding[0], padding[0], padding[1], padding[1])


def _checked_operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, image_shape: Sequence[int], weight_shape: Sequence[int]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Check a convolution's operands as ttnn does, and return their values."""
    require(x.dtype.is_float, f"a convolution does not take {x.dtype.value}")
    require(
        weight.shape == weight_shape, f"the weights have shape {list(weight.shape)}, not {list(weight_shape)}"
    )
    require(x.shape[-1] == image_shape[-1], "the input must have its channels last")
    require(bias is None or tuple(bias.shape)[:-1] == (1, 1, 1), "the bias must be [1, 1, 1, C]")
    return x.host_values.reshape(image_shape), weight.host_values, None if bias is None else bias.host_values


def _run_convolution(
    convolution: Convolution, x: Tensor, dtype: DataType | None, compute: Compute | None, with_size: bool
) -> Any:
    """Compute the convolution, and return its output, with its height and width if `with_size`."""
    compute = compute or default_compute("convolution", x.dtype.value)
    values = convolution.at(
        torch.arange(convolution.positions), torch.arange(len(convolution.weight)), compute
    )
    output = Tensor(values[None, None], dtype or x.dtype, Layout.TILE)
    return (output, tuple(convolution.windows.shape[1:3])) if with_size else output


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
    return_output_dim: bool = False,
) -> Any:
    shapes = (
        (batch_size, input_height, input_width, in_channels),
        (out_channels, in_channels // groups, *kernel_size),
    )
    operands = _checked_operands(input_tensor, weight_tensor, bias_tensor, *shapes)
    convolution = Convolution.of(*operands, stride, _sides(padding), dilation, groups)
    return _run_convolution(convolution, input_tensor, dtype, compute_config, return_output_dim)


@provide("conv_transpose2d")
def conv_transpose2d(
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
    output_padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    dtype: DataType | None = None,
    bias_tensor: Tensor | None = None,
    compute_config: Compute | None = None,
    return_output_dim: bool = False,
) -> Any:
    shapes = (
        (batch_size, input_height, input_width, in_channels),
        (in_channels, out_channels // groups, *kernel_size),
    )
    operands = _checked_operands(input_tensor, weight_tensor, bias_tensor, *shapes)
    convolution = Convolution.transposed(*operands, stride, _sides(padding), dilation, groups, output_padding)
    return _run_convolution(convolution, input_tensor, dtype, compute_config, return_output_dim)


@provide("conv1d")
def conv1d(
    *,
    weight_tensor: Tensor,
    input_length: int,
    kernel_size: int,
    stride: int = 1,
    padding: int | Sequence[int] = 0,
    dilation: int = 1,
    return_output_dim: bool = False,
    **conv2d_kwargs: Any,
) -> Any:
    output, (_, length) = conv2d(
        weight_tensor=weight_tensor.like(weight_tensor.host_values.flatten(2).unsqueeze(2)),
        input_height=1,
        input_width=input_length,
        kernel_size=(1, kernel_size),
        stride=(1, stride),
        padding=(0, padding) if isinstance(padding, int) else (0, 0, *padding),
        dilation=(1, dilation),
        return_output_dim=True,
        **conv2d_kwargs,
    )
    return (output, length) if return_output_dim else output


@provide("experimental.conv3d")
def conv3d(
    *,
    input_tensor: Tensor,
    weight_tensor: Tensor,
    dtype: DataType,
    output_channels: int,
    kernel_size: Sequence[int],
    device: Device | None = None,
    bias_tensor: Tensor | None = None,
    stride: Sequence[int] = (1, 1, 1),
    padding: Sequence[int] = (0, 0, 0),
    dilation: Sequence[int] = (1, 1, 1),
    groups: int = 1,
    compute_kernel_config: Compute | None = None,
) -> Tensor:
    weight = weight_tensor.host_values
    if weight.ndim != 5:
        raise NotModelled("the model's conv3d takes its weights only in torch's shape")
    sides = [edge for edge in reversed(padding) for _ in range(2)]
    windows = pad(input_tensor.values[..., : weight.shape[1] * groups], (0, 0, *sides))
    for dim, size, step, gap in zip((1, 2, 3), kernel_size, stride, dilation, strict=True):
        windows = windows.unfold(dim, (size - 1) * gap + 1, step)[..., ::gap]
    right = weight.unflatten(0, (groups, -1)).permute(0, 3, 4, 5, 2, 1).flatten(1, -2)
    compute = compute_kernel_config or replace(default_compute("convolution", "bfloat16"), fidelity="HiFi2")
    planes = []
    for plane in windows.flatten(0, 1):  # one at a time, since the windows are many times the input
        left = plane.unflatten(2, (groups, -1)).permute(2, 0, 1, 4, 5, 6, 3).flatten(3).flatten(1, 2)
        planes.append(matmul(left, right, compute).transpose(0, 1))
    values = torch.stack(planes).reshape(*windows.shape[:4], output_channels)
    return packed(
        values if bias_tensor is None else values + bias_tensor.values.flatten(), dtype, Layout.ROW_MAJOR
    )
