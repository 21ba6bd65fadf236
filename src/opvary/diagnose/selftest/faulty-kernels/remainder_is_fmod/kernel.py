"""takes the sign of the dividend"""

import ttnn

from opvary import kernel


@kernel("aten.remainder.Scalar")
def k(x, y):
    return ttnn.fmod(x, y)
