"""drops the last term of K"""

from opvary_kernels import product
from opvary_kernels._movement import sliced

from opvary import kernel


@kernel("aten.mm.default")
def k(a, b, *, meta, compute_config):
    return product.matmul(sliced(a, 1, 0, -1), sliced(b, 0, 0, -1), meta=meta, compute_config=compute_config)
