"""Causal attention over 20 keys, whose maximum was taken before, and not used."""

import torch
import ttnn


def up(x, device, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, **more):
    return ttnn.from_torch(x, dtype=dtype, layout=layout, device=device, **more)


def down(t):
    return ttnn.to_torch(t).float()


def run(device):
    torch.manual_seed(7)
    q, k, v = (up(torch.randn(1, 1, 20, 32), device) for _ in range(3))
    ttnn.max(k, -1)
    out = ttnn.transformer.scaled_dot_product_attention(q, k, v, is_causal=True)
    return down(out), torch.nn.functional.scaled_dot_product_attention(
        down(q), down(k), down(v), is_causal=True
    )
