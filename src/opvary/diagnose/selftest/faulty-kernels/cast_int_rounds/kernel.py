"""float to int rounds, where torch truncates"""

import ttnn
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten._to_copy.default")
def k(x, *r):
    return cast(ttnn.round(x), ttnn.int32)
