"""Each token's gradient is added into a bfloat16 table, so a frequent token's sum stalls."""

import math

import torch
import ttnn

from opvary import Decline, kernel


@kernel("aten.embedding_dense_backward.default")
def k(grad, indices, count, padding_idx, by_frequency):
    if by_frequency:
        raise Decline("no scaling by frequency")
    tokens, width, dtype = math.prod(indices.shape), grad.shape[-1], grad.dtype
    kept = ttnn.bfloat16
    ids = torch.arange(count, dtype=torch.int32).reshape(count, 1)
    ids[ids == padding_idx] = -7
    ids = ttnn.from_torch(ids, dtype=ttnn.int32, layout=ttnn.TILE_LAYOUT, device=grad.device())
    picks = ttnn.typecast(ttnn.eq(ids, ttnn.reshape(indices, [1, tokens])), kept)
    grad = ttnn.typecast(ttnn.reshape(grad, [tokens, width]), kept)
    table = ttnn.zeros([count, width], dtype=kept, layout=ttnn.TILE_LAYOUT, device=grad.device())
    for at in range(tokens):
        row = ttnn.where(
            ttnn.slice(picks, [0, at], [count, at + 1]), ttnn.slice(grad, [at, 0], [at + 1, width]), 0.0
        )
        table = ttnn.add(table, row)
    return ttnn.typecast(table, dtype)
