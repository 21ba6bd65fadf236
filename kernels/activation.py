"""Activations that take parameters, and the gradients of activations."""

import ttnn

from opvary import kernel


@kernel("aten.softplus.default")
def softplus(x: ttnn.Tensor, beta: float, threshold: float) -> ttnn.Tensor:
    return ttnn.softplus(x, beta=float(beta), threshold=float(threshold))
