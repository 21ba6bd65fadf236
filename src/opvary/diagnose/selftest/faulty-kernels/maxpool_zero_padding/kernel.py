"""pads with 0, not -inf"""

import ttnn
from opvary_kernels import pooling

from opvary import kernel


@kernel("aten.max_pool2d_with_indices.default", layout="row_major")
def k(x, w, s, p, d, c, *, meta):
    _, i = pooling.max_pool2d_with_indices(x, w, s, p, d, c, meta=meta)
    x = ttnn.pad(x, [(0, 0), (0, 0), (p[0], p[0]), (p[-1], p[-1])], 0.0)
    return pooling.max_pool2d(x, w, s, [0], d, c, meta=meta), i
