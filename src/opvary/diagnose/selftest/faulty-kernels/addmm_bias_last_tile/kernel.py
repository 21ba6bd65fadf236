"""the last tile of columns gets no bias"""

import torch
import ttnn
from opvary_kernels import product
from opvary_kernels._movement import constant

from opvary import kernel


@kernel("aten.addmm.default")
def k(c, a, b, beta, alpha, *, meta, compute_config):
    m = torch.ones(c.shape[0])
    m[-32:] = 0
    return product.add_product(
        ttnn.multiply(c, constant(m, c.dtype, c, ttnn.TILE_LAYOUT)),
        a,
        b,
        beta,
        alpha,
        meta=meta,
        compute_config=compute_config,
    )
