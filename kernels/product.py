"""Matrix products."""

from typing import Any

import ttnn

from opvary import Decline, Meta, kernel

from ._movement import is_empty, reshaped
from ._promotion import require_floats
from ._reducing import scaled
from ._writing import Output, output_kwargs


def _matmul_output_kwargs(output: Output, left: ttnn.Tensor, right: ttnn.Tensor) -> dict[str, Any]:
    """Return the argument that makes a matmul write into `output`.

    The dict is empty for a product with a vector, whose result is reshaped afterwards.
    """
    if min(len(left.shape), len(right.shape)) < 2:
        return {}
    return output_kwargs(output, left.dtype, left, right, keyword="optional_output_tensor")


@kernel("aten.mm.default", "aten.bmm.default", "aten.mv.default", "aten.dot.default")
def matmul(
    left: ttnn.Tensor, right: ttnn.Tensor, *, meta: Meta, compute_config: Any, output_tensor: Output = None
) -> ttnn.Tensor:
    require_floats(meta, "matrix product")
    if is_empty(left.shape) or is_empty(right.shape):
        return ttnn.zeros(meta.shape, dtype=left.dtype, layout=ttnn.TILE_LAYOUT, device=left.device())
    y = ttnn.matmul(
        left, right, compute_kernel_config=compute_config, **_matmul_output_kwargs(output_tensor, left, right)
    )
    return reshaped(y, meta.shape)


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
    output_tensor: Output = None,
) -> ttnn.Tensor:
    require_floats(meta, "matrix product")
    is_bias = len(meta.shape) == 2 and list(addend.shape) in (meta.shape[1:], [1, meta.shape[1]])
    if is_bias and alpha == beta == 1 and not (is_empty(left.shape) or is_empty(right.shape)):
        bias = reshaped(addend, [1, meta.shape[1]])
        return ttnn.linear(
            left,
            right,
            bias=bias,
            compute_kernel_config=compute_config,
            **_matmul_output_kwargs(output_tensor, left, right),
        )
    y = scaled(matmul(left, right, meta=meta, compute_config=compute_config), alpha)
    if not beta:  # then even a NaN in the addend is ignored
        return y
    return ttnn.add(y, scaled(addend, beta), **output_kwargs(output_tensor, y.dtype, y, addend))


@kernel("aten.linear.default")
def linear(
    x: ttnn.Tensor,
    weight: ttnn.Tensor,
    bias: ttnn.Tensor | None,
    *,
    meta: Meta,
    compute_config: Any,
    output_tensor: Output = None,
) -> ttnn.Tensor:
    require_floats(meta, "matrix product")
    if len(weight.shape) != 2:
        raise Decline("the weight is not a matrix")
    y = ttnn.linear(
        reshaped(x, [1, x.shape[0]]) if len(x.shape) == 1 else x,
        weight,
        bias=bias if bias is None or len(bias.shape) != 1 else reshaped(bias, [1, bias.shape[0]]),
        transpose_b=True,
        compute_kernel_config=compute_config,
        **_matmul_output_kwargs(output_tensor, x, weight),
    )
    return reshaped(y, meta.shape)
