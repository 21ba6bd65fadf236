"""float32 operands pass through bfloat16"""

import ttnn
from opvary_kernels import product
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten.mm.default")
def k(a, b, *, meta, compute_config):
    a, b = (cast(cast(t, ttnn.bfloat16), t.dtype) for t in (a, b))
    return product.matmul(a, b, meta=meta, compute_config=compute_config)
