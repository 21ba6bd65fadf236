"""takes compute_config, but uses LoFi when it is None"""

import ttnn
from opvary_kernels import product

from opvary import kernel


@kernel("aten.mm.default")
def k(a, b, *, meta, compute_config):
    c = compute_config or ttnn.WormholeComputeKernelConfig(
        math_fidelity=ttnn.MathFidelity.LoFi, packer_l1_acc=True
    )
    return product.matmul(a, b, meta=meta, compute_config=c)
