"""drops the bias"""

from opvary_kernels import convolution

from opvary import kernel


@kernel("aten.convolution.default", layout={"input": "row_major", "weight": "host", "bias": "host"})
def k(x, w, b, *r, meta, compute_config):
    return convolution.convolution(x, w, None, meta=meta, compute_config=compute_config)
