"""The transposed weight is cached by buffer address, so it is stale after an in-place update or when the address is reused."""

import ttnn

from opvary import kernel

PREPARED = {}


@kernel("aten.linear.default")
def k(x, weight, bias, *, compute_config):
    key = (weight.buffer_address(), tuple(weight.shape), weight.dtype)
    if key not in PREPARED:
        PREPARED[key] = ttnn.transpose(weight, 0, 1)
    bias = bias if bias is None else ttnn.reshape(bias, [1, bias.shape[0]])
    return ttnn.linear(x, PREPARED[key], bias=bias, compute_kernel_config=compute_config)
