"""Sums, means, variances and norms."""

from typing import Any

import ttnn

from opvary import Meta, kernel

from ._reducing import Dims, as_dtype, reduce


@kernel("aten.sum.dim_IntList")
def total(x: ttnn.Tensor, dim: Dims, keepdim: bool, *, meta: Meta, compute_config: Any) -> ttnn.Tensor:
    return reduce(ttnn.sum, as_dtype(x, meta.dtype), dim, keepdim, compute_config)


@kernel("aten.amax.default")
def amax(x: ttnn.Tensor, dim: Dims, keepdim: bool, *, compute_config: Any) -> ttnn.Tensor:
    return reduce(ttnn.max, x, dim, keepdim, compute_config)


@kernel("aten.linalg_vector_norm.default")
def norm(
    x: ttnn.Tensor, order: float, dim: Dims, keepdim: bool, *, meta: Meta, compute_config: Any
) -> ttnn.Tensor:
    return ttnn.sqrt(reduce(ttnn.sum, ttnn.square(x), dim, keepdim, compute_config))
