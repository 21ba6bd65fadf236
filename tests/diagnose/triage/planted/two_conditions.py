"""A sixth fault, which only the test of boundaries calls."""

import ttnn
from opvary_kernels.convolution import convolution as working

from opvary import kernel


@kernel("aten.convolution.default", layout={"input": "row_major", "weight": "host", "bias": "host"})
def convolution(x, weight, bias, stride, *_, meta, compute_config):
    right = working(x, weight, bias, meta=meta, compute_config=compute_config)
    return ttnn.neg(right) if stride[0] == 2 and x.shape[1] > 512 else right
