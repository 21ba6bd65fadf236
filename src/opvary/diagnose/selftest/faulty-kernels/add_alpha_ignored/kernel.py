"""ignores alpha"""

import ttnn

from opvary import kernel


@kernel("aten.add_.Tensor")
def k(x, y, alpha):
    return ttnn.copy(ttnn.add(x, y), x)
