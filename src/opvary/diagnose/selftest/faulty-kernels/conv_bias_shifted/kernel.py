"""bias is one channel off"""

import ttnn
from opvary_kernels import convolution
from opvary_kernels._movement import joined, sliced

from opvary import kernel


@kernel("aten.convolution.default", layout={"input": "row_major", "weight": "host", "bias": "row_major"})
def k(x, w, b, *r, meta, compute_config):
    b = ttnn.from_device(joined([sliced(b, 0, 1, None), sliced(b, 0, 0, 1)], 0))
    return convolution.convolution(x, w, b, meta=meta, compute_config=compute_config)
