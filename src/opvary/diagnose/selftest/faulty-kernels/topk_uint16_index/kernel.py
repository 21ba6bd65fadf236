"""indices wrap at 65,536"""

import ttnn
from opvary_kernels import sorting

from opvary import kernel


@kernel("aten.topk.default")
def k(x, *r, meta):
    v, i = sorting.topk(x, *r, meta=meta)
    return v, ttnn.bitwise_and(i, 65535)
