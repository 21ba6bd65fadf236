"""One output buffer is kept for each shape, so a later call overwrites an earlier result that is still in use."""

import ttnn

from opvary import kernel

BUFFERS = {}


@kernel("aten.silu.default")
def k(x):
    key = (tuple(x.shape), x.dtype)
    if key not in BUFFERS or not BUFFERS[key].is_allocated():
        BUFFERS[key] = ttnn.empty_like(x)
    return ttnn.silu(x, output_tensor=BUFFERS[key])
