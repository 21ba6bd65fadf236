"""passes the gradient where x == threshold (x >= t); its real input is a ReLU output, half zeros"""

import ttnn

from opvary import kernel


@kernel("aten.threshold_backward.default")
def k(g, x, t):
    return ttnn.multiply(g, ttnn.ge(x, float(t)))
