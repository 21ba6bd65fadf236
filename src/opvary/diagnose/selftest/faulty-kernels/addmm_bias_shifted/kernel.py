"""bias is one channel off"""

from opvary_kernels import product
from opvary_kernels._movement import joined, sliced

from opvary import kernel


@kernel("aten.addmm.default")
def k(c, a, b, beta, alpha, *, meta, compute_config):
    return product.add_product(
        joined([sliced(c, 0, 1, None), sliced(c, 0, 0, 1)], 0),
        a,
        b,
        beta,
        alpha,
        meta=meta,
        compute_config=compute_config,
    )
