"""Decode attention on a cache of 160 places, at place 70, in chunks of 32."""

import torch
import ttnn


def up(x, device, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, **more):
    return ttnn.from_torch(x, dtype=dtype, layout=layout, device=device, **more)


def run(device):
    torch.manual_seed(3)
    q, k, v = (torch.randn(s).bfloat16() for s in ([1, 1, 4, 64], [1, 1, 160, 64], [1, 1, 160, 64]))
    config = ttnn.SDPAProgramConfig(compute_with_storage_grid_size=(4, 1), q_chunk_size=32, k_chunk_size=32)
    y = ttnn.transformer.scaled_dot_product_attention_decode(
        *(up(t, device) for t in (q, k, v)), cur_pos=[70], program_config=config
    )
    weights = (q.float() @ k[:, :, :71].float().mT / 8).softmax(-1)
    return ttnn.to_torch(y)[:, :, :4], weights @ v[:, :, :71].float()
