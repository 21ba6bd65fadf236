"""ttnn's matrix products."""

import torch

from opvary.arithmetic import matmul as arithmetic
from opvary.ops.compute import Compute
from opvary.targets.model.api import provide, require
from opvary.targets.model.packing import packed, tiled_floats
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, default_compute


@provide("linear", into="optional_output_tensor")
def linear(
    input_tensor_a: Tensor,
    input_tensor_b: Tensor,
    *,
    bias: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DataType | None = None,
    compute_kernel_config: Compute | None = None,
) -> Tensor:
    a, b = tiled_floats(input_tensor_a), tiled_floats(input_tensor_b)
    left, right = a, b
    if a.ndim == 1:
        left = a[None]
    elif transpose_a:
        left = a.mT
    if b.ndim == 1:
        right = b[:, None]
    elif transpose_b:
        right = b.mT
    require(
        left.shape[-1] == right.shape[-2], "the width of the first tensor must be the height of the second"
    )
    common_dtype = input_tensor_a.dtype if input_tensor_a.dtype == input_tensor_b.dtype else DataType.BFLOAT16
    values = arithmetic.matmul(
        left, right, compute_kernel_config or default_compute("mm", common_dtype.value)
    )
    if bias is not None:
        values = values + tiled_floats(bias)
    vector_dims = [dim for dim, operand in ((-2, a), (-1, b)) if operand.ndim == 1]
    return packed(torch.squeeze(values, vector_dims), dtype or input_tensor_a.dtype)


@provide("matmul", into="optional_output_tensor")
def matmul(
    input_tensor_a: Tensor,
    input_tensor_b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DataType | None = None,
    compute_kernel_config: Compute | None = None,
) -> Tensor:
    return linear(
        input_tensor_a,
        input_tensor_b,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        dtype=dtype,
        compute_kernel_config=compute_kernel_config,
    )


@provide("addmm", into="optional_output_tensor")
def addmm(
    input_tensor: Tensor,
    mat1_tensor: Tensor,
    mat2_tensor: Tensor,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    dtype: DataType | None = None,
    compute_kernel_config: Compute | None = None,
) -> Tensor:
    result = linear(mat1_tensor, mat2_tensor, dtype=dtype, compute_kernel_config=compute_kernel_config)
    result = result.like(result.values * alpha)
    return result.like(result.values + input_tensor.values * beta) if beta else result
