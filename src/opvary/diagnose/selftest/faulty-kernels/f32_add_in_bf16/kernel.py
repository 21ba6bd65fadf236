"""float32 computed in bfloat16"""

import ttnn
from opvary_kernels._movement import cast

from opvary import kernel


@kernel("aten.add.Tensor")
def k(x, y):
    return cast(ttnn.add(cast(x, ttnn.bfloat16), cast(y, ttnn.bfloat16)), x.dtype)
