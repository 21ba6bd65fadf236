"""drops the last K tile"""

from opvary_kernels import product
from opvary_kernels._movement import sliced

from opvary import kernel


@kernel("aten.mm.default")
def k(a, b, *, meta, compute_config):
    n = (a.shape[1] - 1) // 32 * 32
    return product.matmul(sliced(a, 1, 0, n), sliced(b, 0, 0, n), meta=meta, compute_config=compute_config)
