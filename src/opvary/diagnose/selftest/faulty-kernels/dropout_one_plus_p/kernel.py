"""scales by 1 + p"""

import ttnn
from opvary_kernels import sampling

from opvary import kernel


@kernel("aten.native_dropout.default")
def k(x, p, t):
    _, m = sampling.dropout(x, p, t)
    return ttnn.multiply(ttnn.multiply(x, m), 1 + p), m
