import ttnn

from opvary import Decline, kernel


@kernel("aten.special_xlog1py.default")
def xlog1py(x: ttnn.Tensor, y: ttnn.Tensor) -> ttnn.Tensor:
    if x.dtype == ttnn.int32 or x.dtype != y.dtype:
        raise Decline("it takes two floats of one dtype")
    return ttnn.multiply(x, ttnn.log1p(y))
