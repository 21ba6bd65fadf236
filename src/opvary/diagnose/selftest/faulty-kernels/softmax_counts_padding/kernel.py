"""tile padding (zeros) joins the denominator"""

import ttnn
from opvary_kernels._movement import sliced

from opvary import kernel


@kernel("aten._softmax.default")
def k(x, dim, h, *, meta, compute_config):
    w = x.shape[-1]
    x = ttnn.pad(x, [(0, 0)] * (len(x.shape) - 1) + [(0, -w % 32)], 0.0)
    return sliced(ttnn.softmax(x, -1, compute_kernel_config=compute_config), -1, 0, w)
