"""Compares with >=, so among equal maxima it returns the last where torch returns the first."""

import torch
import ttnn

from opvary import Decline, kernel


@kernel("aten.argmax.default")
def k(x, dim, keepdim, *, meta):
    if dim is None or dim % len(x.shape) != len(x.shape) - 1:
        raise Decline("only the last dimension")
    axis, width = len(x.shape) - 1, x.shape[-1]
    is_top = ttnn.logical_or(ttnn.eq(x, ttnn.max(x, [axis], True)), ttnn.isnan(x))
    is_top = ttnn.where(ttnn.max(ttnn.isnan(x), [axis], True), ttnn.isnan(x), is_top)
    ranks = torch.arange(1, width + 1).float().reshape([1] * axis + [width])
    ranks = ttnn.from_torch(ranks, dtype=ttnn.float32, layout=ttnn.TILE_LAYOUT, device=x.device())
    ranked = ttnn.where(ttnn.typecast(is_top, ttnn.float32), ranks, 0.0)
    return ttnn.reshape(ttnn.argmax(ttnn.to_layout(ranked, ttnn.ROW_MAJOR_LAYOUT), -1), list(meta.shape))
