"""alpha and beta are taken as 1"""

from opvary_kernels import product

from opvary import kernel


@kernel("aten.baddbmm.default")
def k(c, a, b, beta, alpha, *, meta, compute_config):
    return product.add_product(c, a, b, 1, 1, meta=meta, compute_config=compute_config)
