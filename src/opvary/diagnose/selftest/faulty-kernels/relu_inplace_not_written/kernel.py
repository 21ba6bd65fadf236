"""returns the result but does not write it"""

import ttnn

from opvary import kernel


@kernel("aten.relu_.default")
def k(x):
    return ttnn.relu(x)
