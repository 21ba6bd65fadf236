"""the last output row is 0"""

import torch
import ttnn
from opvary_kernels import product
from opvary_kernels._movement import constant, tiles

from opvary import kernel


@kernel("aten.mm.default")
def k(a, b, *, meta, compute_config):
    y = product.matmul(a, b, meta=meta, compute_config=compute_config)
    m = torch.ones(meta.shape)
    m[-1] = 0
    return ttnn.multiply(tiles(y), constant(m, y.dtype, y, ttnn.TILE_LAYOUT))
