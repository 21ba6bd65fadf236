import ttnn

from opvary import kernel

from ._writing import Output, into


@kernel("aten.relu.default")
def relu(x: ttnn.Tensor, *, output_tensor: Output = None) -> ttnn.Tensor:
    return ttnn.relu(x, **into(output_tensor, x.dtype, x))
