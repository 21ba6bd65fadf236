"""variance is E[x^2], without - mean^2"""

import ttnn
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten.native_layer_norm.default")
def k(x, n, w, b, eps, *, meta, compute_config):
    f = cast(x, ttnn.float32)
    m = ttnn.mean(f, [-1], True)
    r = ttnn.rsqrt(ttnn.add(ttnn.mean(ttnn.square(f), [-1], True), float(eps)))
    y = ttnn.multiply(ttnn.subtract(f, m), r)
    y = y if w is None else ttnn.multiply(y, cast(w, ttnn.float32))
    y = y if b is None else ttnn.add(y, cast(b, ttnn.float32))
    return cast(y, x.dtype), cast(m, x.dtype), cast(r, x.dtype)
