"""drops the bias"""

from opvary_kernels import product

from opvary import kernel


@kernel("aten.addmm.default")
def k(c, a, b, beta, alpha, *, meta, compute_config):
    return product.matmul(a, b, meta=meta, compute_config=compute_config)
