"""ttnn's softmax in its several forms, and attention."""

import torch

from opvary.arithmetic.matmul import matmul
from opvary.arithmetic.rounding import round_half_away
from opvary.ops.compute import Compute
from opvary.targets.model.api import provide, require
from opvary.targets.model.packing import packed, refuse_low_fidelity, tiled_floats
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, default_compute


def _exponentials(values: torch.Tensor, dim: int, dtype: DataType) -> torch.Tensor:
    """Return exp(values - max) along `dim`, rounded to bfloat16 at each step unless `dtype` is float32."""
    shifted = values - values.amax(dim, keepdim=True)
    return shifted.exp() if dtype == DataType.FLOAT32 else round_half_away(round_half_away(shifted).exp())


@provide("softmax")
def softmax(
    input_tensor: Tensor,
    dim: int = -1,
    *,
    compute_kernel_config: Compute | None = None,
    numeric_stable: bool = True,
) -> Tensor:
    values = tiled_floats(input_tensor)
    require(values.ndim > 0, "softmax does not take a tensor with no dimensions")
    if values.numel() == 0:
        return input_tensor
    powers = _exponentials(values, dim, input_tensor.dtype) if numeric_stable else values.exp()
    return packed(powers / powers.sum(dim, keepdim=True), input_tensor.dtype)


@provide("moreh_logsoftmax", into="output_tensor")
def log_softmax(input_tensor: Tensor, dim: int, *, compute_kernel_config: Compute | None = None) -> Tensor:
    refuse_low_fidelity(compute_kernel_config)
    require(input_tensor.logical_volume(), "ttnn crashes on the log-softmax of a tensor with no elements")
    return packed(tiled_floats(input_tensor).log_softmax(dim), input_tensor.dtype)


def _backward_operands(*tensors: Tensor) -> list[torch.Tensor]:
    require(
        all(tensor.dtype != DataType.FLOAT32 for tensor in tensors),
        "a softmax's gradient does not take float32",
    )
    require(tensors[0].logical_volume(), "ttnn crashes on the gradient of a softmax with no elements")
    return [tiled_floats(tensor) for tensor in tensors]


@provide("moreh_softmax_backward", into="input_grad_tensor")
def softmax_backward(
    output_tensor: Tensor,
    output_grad_tensor: Tensor,
    dim: int,
    *,
    compute_kernel_config: Compute | None = None,
) -> Tensor:
    refuse_low_fidelity(compute_kernel_config)
    y, gradient = _backward_operands(output_tensor, output_grad_tensor)
    return packed(y * (gradient - (y * gradient).sum(dim, keepdim=True)), output_tensor.dtype)


@provide("moreh_logsoftmax_backward", into="input_grad_tensor")
def log_softmax_backward(
    output_tensor: Tensor,
    output_grad_tensor: Tensor,
    dim: int,
    *,
    compute_kernel_config: Compute | None = None,
) -> Tensor:
    refuse_low_fidelity(compute_kernel_config)
    y, gradient = _backward_operands(output_tensor, output_grad_tensor)
    return packed(gradient - y.exp() * gradient.sum(dim, keepdim=True), output_tensor.dtype)


@provide("transformer.scaled_dot_product_attention")
def attention(
    input_tensor_q: Tensor,
    input_tensor_k: Tensor,
    input_tensor_v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = True,
    scale: float | None = None,
    compute_kernel_config: Compute | None = None,
) -> Tensor:
    dtype = input_tensor_q.dtype
    require(dtype != DataType.FLOAT32, "attention does not take float32")
    require(not (is_causal and attn_mask is not None), "causal attention takes no mask")
    query, key, value = (
        tiled_floats(operand) for operand in (input_tensor_q, input_tensor_k, input_tensor_v)
    )
    key, value = (
        operand.repeat_interleave(query.shape[1] // operand.shape[1], 1) for operand in (key, value)
    )
    compute = compute_kernel_config or default_compute("scaled_dot_product_attention", dtype.value)
    scores = matmul(query, key.mT, compute) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores += torch.full(scores.shape[-2:], -torch.inf).triu(1)
    elif attn_mask is not None:
        scores += tiled_floats(attn_mask)
    powers = _exponentials(scores, -1, dtype)
    # Each chunk of keys starts from an empty accumulator, as under packer accumulation.
    chunked = Compute(compute.fidelity, compute.fp32_accumulate, packer_l1_accumulate=True)
    return packed(matmul(powers, value, chunked, block=1) / powers.sum(-1, keepdim=True), dtype)
