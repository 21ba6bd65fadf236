"""the output does not subtract the mean (RMS norm); the statistics are right"""

import ttnn
from opvary_kernels import normalization

from opvary import kernel


@kernel("aten.native_layer_norm.default")
def k(x, n, w, b, eps, *, meta, compute_config):
    _, m, r = normalization.layer_norm(x, n, w, b, eps, meta=meta, compute_config=compute_config)
    y = ttnn.rms_norm(x, epsilon=eps, weight=w, compute_kernel_config=compute_config)
    return (y if b is None else ttnn.add(y, b)), m, r
