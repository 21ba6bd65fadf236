"""Softmax, its logarithm, and their gradients."""

from typing import Any

import ttnn

from opvary import Meta, kernel

from ._empty import if_empty
from ._movement import cast, reshaped
from ._reducing import reduce
from ._writing import Output, memory_kwargs, output_kwargs


def _as_matrix(x: ttnn.Tensor, dim: int) -> tuple[ttnn.Tensor, int]:
    """Return `x` with at least two dimensions and a non-negative `dim`, as the moreh ops require."""
    return (x, dim % len(x.shape)) if len(x.shape) > 1 else (reshaped(x, [1, 1, *x.shape][-2:]), 1)


@kernel("aten._softmax.default")
@if_empty(0)
def softmax(
    x: ttnn.Tensor,
    dim: int,
    _half_to_float: bool,
    *,
    meta: Meta,
    compute_config: Any,
    output_tensor: Output = None,
) -> ttnn.Tensor:
    x = reshaped(cast(x, meta.dtype), meta.shape or [1])  # ttnn refuses a tensor with no dimensions
    y = ttnn.softmax(x, dim, compute_kernel_config=compute_config, **memory_kwargs(output_tensor))
    return reshaped(y, meta.shape)


@kernel("aten._safe_softmax.default")
@if_empty(0)
def safe_softmax(x: ttnn.Tensor, dim: int, *, meta: Meta, compute_config: Any) -> ttnn.Tensor:
    """Compute a softmax in which a fully masked row gives zeros."""
    x = cast(x, meta.dtype)
    is_masked = ttnn.isneginf(reduce(ttnn.max, x, dim, True, compute_config))
    return ttnn.where(is_masked, 0.0, softmax(x, dim, False, meta=meta, compute_config=compute_config))


@kernel("aten._log_softmax.default")
@if_empty(0)
def log_softmax(
    x: ttnn.Tensor,
    dim: int,
    _half_to_float: bool,
    *,
    meta: Meta,
    compute_config: Any,
    output_tensor: Output = None,
) -> ttnn.Tensor:
    x = cast(x, meta.dtype)
    out_kwargs = output_kwargs(output_tensor, x.dtype, x) if len(x.shape) > 1 else {}
    y = ttnn.moreh_logsoftmax(*_as_matrix(x, dim), compute_kernel_config=compute_config, **out_kwargs)
    return reshaped(y, meta.shape)


@kernel("aten._softmax_backward_data.default", "aten._log_softmax_backward_data.default")
@if_empty(0)
def softmax_backward(
    gradient: ttnn.Tensor,
    y: ttnn.Tensor,
    dim: int,
    *,
    meta: Meta,
    compute_config: Any,
    output_tensor: Output = None,
) -> ttnn.Tensor:
    backward = ttnn.moreh_logsoftmax_backward if "log" in meta.op else ttnn.moreh_softmax_backward
    out_kwargs = {}
    if len(y.shape) > 1:
        out_kwargs = output_kwargs(output_tensor, y.dtype, y, gradient, keyword="input_grad_tensor")
    result = backward(
        _as_matrix(y, dim)[0], *_as_matrix(gradient, dim), compute_kernel_config=compute_config, **out_kwargs
    )
    return cast(reshaped(result, meta.shape), meta.dtype)
