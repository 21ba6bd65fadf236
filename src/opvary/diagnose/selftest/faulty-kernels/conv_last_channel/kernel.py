"""never reads the last input channel"""

import torch
import ttnn
from opvary_kernels import convolution
from opvary_kernels._movement import constant

from opvary import kernel


@kernel("aten.convolution.default", layout={"input": "row_major", "weight": "host", "bias": "host"})
def k(x, w, b, *r, meta, compute_config):
    m = torch.ones(list(x.shape))
    m[:, -1] = 0
    x = ttnn.multiply(x, constant(m, x.dtype, x))
    return convolution.convolution(x, w, b, meta=meta, compute_config=compute_config)
