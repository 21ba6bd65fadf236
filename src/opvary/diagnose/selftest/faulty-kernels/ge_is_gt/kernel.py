""">= is >"""

import ttnn

from opvary import kernel


@kernel("aten.ge.Scalar")
def k(x, y):
    return ttnn.gt(x, y)
