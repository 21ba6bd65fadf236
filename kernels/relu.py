import ttnn

from opvary import kernel


@kernel("aten.relu.default")
def relu(x: ttnn.Tensor) -> ttnn.Tensor:
    return ttnn.relu(x)
