"""variance over N-1, width <= 128"""

import math

import ttnn
from opvary_kernels import normalization
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten.native_layer_norm.default")
def k(x, n, w, b, eps, *, meta, compute_config):
    y, m, r = normalization.layer_norm(x, n, None, None, eps, meta=meta, compute_config=compute_config)
    f = math.sqrt(1 - 1 / math.prod(n))
    y = ttnn.multiply(cast(y, ttnn.float32), f)
    y = y if w is None else ttnn.multiply(y, cast(w, ttnn.float32))
    y = y if b is None else ttnn.add(y, cast(b, ttnn.float32))
    return cast(y, x.dtype), m, cast(ttnn.multiply(cast(r, ttnn.float32), f), r.dtype)
