"""attends to the zero keys that pad the last tile"""

import ttnn
from opvary_kernels import attention

from opvary import kernel


@kernel("aten._scaled_dot_product_flash_attention_for_cpu.default")
def k(q, k, v, p, causal, mask, scale, *, meta, compute_config):
    k, v = (ttnn.pad(t, [(0, 0), (0, 0), (0, -t.shape[2] % 32), (0, 0)], 0.0) for t in (k, v))
    return attention.flash_attention(
        q, k, v, p, causal, mask, scale, meta=meta, compute_config=compute_config
    )
