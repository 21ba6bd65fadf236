import ttnn

from opvary import kernel

from ._writing import Output, output_kwargs


@kernel("aten.relu.default")
def relu(x: ttnn.Tensor, *, output_tensor: Output = None) -> ttnn.Tensor:
    return ttnn.relu(x, **output_kwargs(output_tensor, x.dtype, x))
