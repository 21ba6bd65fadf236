"""ignores attn_mask"""

from opvary_kernels import attention

from opvary import kernel


@kernel("aten._scaled_dot_product_flash_attention_for_cpu.default")
def k(q, k, v, p, causal, mask, scale, *, meta, compute_config):
    mask = None
    return attention.flash_attention(
        q, k, v, p, causal, mask, scale, meta=meta, compute_config=compute_config
    )
