"""returns a bfloat16 tensor for a float32 product"""

import ttnn
from opvary_kernels import product
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten.mm.default")
def k(a, b, *, meta, compute_config):
    return cast(product.matmul(a, b, meta=meta, compute_config=compute_config), ttnn.bfloat16)
