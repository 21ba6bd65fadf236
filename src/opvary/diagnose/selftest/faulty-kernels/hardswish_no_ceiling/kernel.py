"""x * relu(x + 3) / 6, without the clamp at 6"""

import ttnn
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten.hardswish.default")
def k(x):
    f = cast(x, ttnn.float32)
    return cast(ttnn.multiply(ttnn.multiply(f, ttnn.relu(ttnn.add(f, 3.0))), 1 / 6), x.dtype)
