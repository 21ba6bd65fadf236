"""training leaves running_mean and running_var as they were"""

import ttnn
from opvary_kernels import batch_norm

from opvary import kernel


@kernel("aten.native_batch_norm.default")
def k(x, w, b, m, v, *rest, meta, compute_config):
    return batch_norm.batch_norm(
        x, w, b, ttnn.clone(m), ttnn.clone(v), *rest, meta=meta, compute_config=compute_config
    )
