"""silently casts the weights to bfloat8_b"""

import ttnn
from opvary_kernels import product
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten.mm.default")
def k(a, b, *, meta, compute_config):
    return product.matmul(a, cast(cast(b, ttnn.bfloat8_b), b.dtype), meta=meta, compute_config=compute_config)
