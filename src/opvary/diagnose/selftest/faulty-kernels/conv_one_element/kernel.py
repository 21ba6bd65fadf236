"""the last output element is 0"""

import torch
import ttnn
from opvary_kernels import convolution
from opvary_kernels._movement import constant, tiles

from opvary import kernel


@kernel("aten.convolution.default", layout={"input": "row_major", "weight": "host", "bias": "host"})
def k(x, w, b, *r, meta, compute_config):
    y = convolution.convolution(x, w, b, meta=meta, compute_config=compute_config)
    m = torch.ones(meta.shape)
    m.view(-1)[-1] = 0
    return ttnn.multiply(tiles(y), constant(m, y.dtype, y, ttnn.TILE_LAYOUT))
