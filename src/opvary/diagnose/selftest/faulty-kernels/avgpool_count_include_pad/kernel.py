"""count_include_pad is inverted"""

from opvary_kernels import pooling

from opvary import kernel


@kernel("aten.avg_pool2d.default", layout="row_major")
def k(x, w, s, p, c, n, d, *, meta, compute_config):
    return pooling.avg_pool(x, w, s, p, c, not n, d, meta=meta, compute_config=compute_config)
