from typing import Any

import ttnn

from opvary import Meta, kernel

from ._reducing import as_dtype


@kernel("aten._softmax.default")
def softmax(
    x: ttnn.Tensor, dim: int, _half_to_float: bool, *, meta: Meta, compute_config: Any
) -> ttnn.Tensor:
    return ttnn.softmax(as_dtype(x, meta.dtype), dim, compute_kernel_config=compute_config)
