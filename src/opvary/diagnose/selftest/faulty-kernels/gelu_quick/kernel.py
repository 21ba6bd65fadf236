"""x * sigmoid(1.702 x)"""

import ttnn
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten.gelu.default")
def k(x, approximate):
    f = cast(x, ttnn.float32)
    return cast(ttnn.multiply(f, ttnn.sigmoid(ttnn.multiply(f, 1.702))), x.dtype)
