"""Resizing images, sampling them on a grid, and folding columns into them."""

from collections.abc import Sequence
from typing import Any

from torch.nn import functional

from opvary.targets.model.api import provide, require
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, Layout, MemoryConfig


@provide("upsample")
def upsample(
    input_tensor: Tensor,
    scale_factor: float | Sequence[float],
    *,
    mode: str = "nearest",
    compute_kernel_config: Any = None,
) -> Tensor:
    factors = [
        float(it) for it in (scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * 2)
    ]
    require(mode in ("nearest", "bilinear"), "the mode must be nearest or bilinear")
    require(mode == "nearest" or all(it.is_integer() for it in factors), "bilinear needs whole factors")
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
