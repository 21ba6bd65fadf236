"""does not subtract the row maximum"""

import ttnn
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten._softmax.default")
def k(x, dim, h):
    e = ttnn.exp(cast(x, ttnn.float32))
    return cast(ttnn.divide(e, ttnn.sum(e, [dim], True)), x.dtype)
