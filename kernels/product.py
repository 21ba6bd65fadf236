from typing import Any

import ttnn

from opvary import kernel


@kernel("aten.mm.default")
def matmul(left: ttnn.Tensor, right: ttnn.Tensor, *, compute_config: Any) -> ttnn.Tensor:
    return ttnn.matmul(left, right, compute_kernel_config=compute_config)
