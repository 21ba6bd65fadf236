"""ReLU6 ignores max_val"""

import ttnn

from opvary import kernel


@kernel("aten.hardtanh_.default")
def k(x, low, high):
    return ttnn.copy(ttnn.hardtanh(x, min_val=float(low), max_val=1e30), x)
