"""ttnn's pooling and resampling of images, which have their channels last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from opvary.targets.model.api import NotModelled, provide, require
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, Layout, MemoryConfig


def _to_nchw(tensor: Tensor, batch: int, height: int, width: int, channels: int) -> torch.Tensor:
    """Check a pooling input as ttnn does, and return it as a float32 [N, C, H, W] image."""
    require(tensor.dtype in (DataType.BFLOAT16, DataType.BFLOAT8_B), "pooling takes bfloat16 or bfloat8_b")
    require(tensor.shape[-1] == channels, "the input must have its channels last")
    return tensor.values.reshape(batch, height, width, channels).permute(0, 3, 1, 2).float()


def _from_nchw(image: torch.Tensor, dtype: DataType, layout: Layout) -> Tensor:
    """Convert an [N, C, H, W] image to ttnn's [1, 1, N * H * W, C]."""
    return Tensor(image.permute(0, 2, 3, 1).reshape(1, 1, -1, image.shape[1]), dtype, layout)


def _symmetric_padding(padding: Sequence[int]) -> list[int]:
    """Return the padding as [height, width], or raise `NotModelled` if opposite sides differ."""
    if len(padding) == 4 and list(padding[::2]) != list(padding[1::2]):
        raise NotModelled("the model's pooling has no uneven padding")
    return list(padding[::2] if len(padding) == 4 else padding)


@provide("max_pool2d")
def max_pool2d(
    input_tensor: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool = False,
    *,
    applied_shard_scheme: Any = None,
    return_indices: bool = False,
    dtype: DataType = DataType.BFLOAT16,
    output_layout: Layout = Layout.ROW_MAJOR,
) -> Any:
    image = _to_nchw(input_tensor, batch_size, input_h, input_w, channels)
    values, indices = functional.max_pool2d_with_indices(
        image, list(kernel_size), list(stride), _symmetric_padding(padding), list(dilation), ceil_mode
    )
    output = _from_nchw(values, dtype, output_layout)
    index_dtype = DataType.UINT16 if input_h * input_w < 2**16 else DataType.UINT32
    return (output, _from_nchw(indices, index_dtype, output_layout)) if return_indices else output


@provide("avg_pool2d")
def avg_pool2d(
    input_tensor: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    applied_shard_scheme: Any = None,
    compute_kernel_config: Any = None,
    dtype: DataType = DataType.BFLOAT16,
    output_layout: Layout = Layout.ROW_MAJOR,
) -> Tensor:
    image = _to_nchw(input_tensor, batch_size, input_h, input_w, channels)
    geometry = (list(kernel_size), list(stride), _symmetric_padding(padding), ceil_mode)
    sums = functional.avg_pool2d(image, *geometry, divisor_override=1)
    ones = torch.ones(1, 1, input_h, input_w)
    means = functional.avg_pool2d(ones, *geometry, count_include_pad, divisor_override)
    reciprocals = means / functional.avg_pool2d(ones, *geometry, divisor_override=1)
    return _from_nchw(sums * _truncate_to_bfloat16(reciprocals), dtype, output_layout)


def _truncate_to_bfloat16(reciprocals: torch.Tensor) -> torch.Tensor:
    """Truncate the reciprocals of the divisors to bfloat16, as the device does before multiplying."""
    return ((reciprocals * (1 + 2**-20)).view(torch.int32) & -(2**16)).view(torch.float32)


@provide("adaptive_avg_pool2d")
def adaptive_avg_pool2d(
    input_tensor: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    output_size: Sequence[int],
    *,
    compute_kernel_config: Any = None,
) -> Tensor:
    image = _to_nchw(input_tensor, batch_size, input_h, input_w, channels)
    return _from_nchw(
        functional.adaptive_avg_pool2d(image, (output_size[0], output_size[1])),
        DataType.BFLOAT16,
        Layout.ROW_MAJOR,
    )


@provide("upsample")
def upsample(
    input_tensor: Tensor,
    scale_factor: float | Sequence[float],
    *,
    mode: str = "nearest",
    compute_kernel_config: Any = None,
) -> Tensor:
    factors = [
        float(factor)
        for factor in (scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * 2)
    ]
    require(mode in ("nearest", "bilinear"), "the mode must be nearest or bilinear")
    require(
        mode == "nearest" or all(factor.is_integer() for factor in factors), "bilinear needs whole factors"
    )
    image = input_tensor.values.permute(0, 3, 1, 2)
    exact = image.float() if input_tensor.dtype.is_float else image.double()
    resized = functional.interpolate(exact, scale_factor=factors, mode=mode)
    return input_tensor.like(resized.permute(0, 2, 3, 1))


@provide("grid_sample")
def grid_sample(
    input_tensor: Tensor,
    grid: Tensor,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    require(input_tensor.layout == grid.layout == Layout.ROW_MAJOR, "grid_sample takes rows")
    require(input_tensor.shape[-1] % 32 == 0, "the channels must be a multiple of 32")
    require(
        padding_mode == "zeros" and mode != "bicubic", "grid_sample has only zero padding, and no bicubic"
    )
    image = input_tensor.values.permute(0, 3, 1, 2).float()
    sampled = functional.grid_sample(image, grid.values.float(), mode, padding_mode, align_corners)
    return input_tensor.like(sampled.permute(0, 2, 3, 1))


@provide("moreh_fold")
def moreh_fold(
    input: Tensor,
    output: None,
    output_size: Sequence[int],
    kernel_size: Sequence[int],
    dilation: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    stride: Sequence[int] = (1, 1),
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    is_float = input.dtype in (DataType.BFLOAT16, DataType.FLOAT32)
    require(is_float and input.layout == Layout.ROW_MAJOR, "fold takes floats in rows")
    geometry = (tuple(sizes) for sizes in (output_size, kernel_size, dilation, padding, stride))
    return input.like(functional.fold(input.values.float(), *geometry))
