"""int32 through float32"""

import ttnn
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten.add.Tensor")
def k(x, y):
    y = cast(y, ttnn.float32) if isinstance(y, ttnn.Tensor) else float(y)
    return cast(ttnn.add(cast(x, ttnn.float32), y), ttnn.int32)
