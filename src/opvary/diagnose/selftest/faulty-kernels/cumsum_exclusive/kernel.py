"""exclusive scan"""

import ttnn
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten.cumsum.default")
def k(x, dim, *, meta):
    x = cast(x, meta.dtype)
    return ttnn.subtract(ttnn.cumsum(x, dim), x)
