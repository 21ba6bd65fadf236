"""Matrix products."""

from typing import Any

import ttnn

from opvary import Decline, Meta, kernel

from ._movement import is_empty, reshaped
from ._reducing import scaled


@kernel("aten.mm.default", "aten.bmm.default", "aten.mv.default", "aten.dot.default")
def matmul(left: ttnn.Tensor, right: ttnn.Tensor, *, meta: Meta, compute_config: Any) -> ttnn.Tensor:
    if not meta.outputs[0].is_floating_point():
        raise Decline("ttnn has no matrix product of integers")
    if is_empty(left.shape) or is_empty(right.shape):
        return ttnn.zeros(meta.shape, dtype=left.dtype, layout=ttnn.TILE_LAYOUT, device=left.device())
    return reshaped(ttnn.matmul(left, right, compute_kernel_config=compute_config), meta.shape)


@kernel("aten.addmm.default", "aten.baddbmm.default", "aten.addmv.default")
def add_product(
    addend: ttnn.Tensor,
    left: ttnn.Tensor,
    right: ttnn.Tensor,
    beta: float,
    alpha: float,
    *,
    meta: Meta,
    compute_config: Any,
) -> ttnn.Tensor:
    is_layer = len(meta.shape) == 2 and list(addend.shape) in (meta.shape[1:], [1, meta.shape[1]])
    if is_layer and alpha == beta == 1 and not (is_empty(left.shape) or is_empty(right.shape)):
        bias = reshaped(addend, [1, meta.shape[1]])
        return ttnn.linear(left, right, bias=bias, compute_kernel_config=compute_config)
    y = scaled(matmul(left, right, meta=meta, compute_config=compute_config), alpha)
    return ttnn.add(y, scaled(addend, beta)) if beta else y  # with beta 0, even a NaN in it is ignored


@kernel("aten.linear.default")
def linear(
    x: ttnn.Tensor, weight: ttnn.Tensor, bias: ttnn.Tensor | None, *, meta: Meta, compute_config: Any
) -> ttnn.Tensor:
    if len(weight.shape) != 2:
        raise Decline("the weight is not a matrix")
    y = ttnn.linear(
        reshaped(x, [1, x.shape[0]]) if len(x.shape) == 1 else x,
        weight,
        bias=bias if bias is None or len(bias.shape) != 1 else reshaped(bias, [1, bias.shape[0]]),
        transpose_b=True,
        compute_kernel_config=compute_config,
    )
    return reshaped(y, meta.shape)
