"""writes its result over its input"""

import ttnn

from opvary import kernel


@kernel("aten.relu.default")
def k(x):
    return ttnn.copy(ttnn.relu(x), x)
