"""divides by the count rounded up to a tile"""

import math

import ttnn
from opvary_kernels import reduction

from opvary import kernel


@kernel("aten.mean.dim")
def k(x, dim, *r, meta, compute_config):
    n = math.prod(x.shape[d] for d in dim)
    return ttnn.multiply(reduction.mean(x, meta=meta, compute_config=compute_config), n / (n + -n % 32))
