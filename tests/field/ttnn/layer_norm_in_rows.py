"""Layer norm with the input, weight and bias all row-major. A hang is the fault."""

import torch
import ttnn


def up(x, device, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, **more):
    return ttnn.from_torch(x, dtype=dtype, layout=layout, device=device, **more)


def run(device):
    torch.manual_seed(3)
    x, w, b = torch.randn(32, 64).bfloat16(), torch.randn(64).bfloat16(), torch.randn(64).bfloat16()
    x_, w_, b_ = (
        up(t, device, layout=ttnn.ROW_MAJOR_LAYOUT) for t in (x, w.view(1, 1, 2, 32), b.view(1, 1, 2, 32))
    )
    y = ttnn.layer_norm(x_, weight=w_, bias=b_, epsilon=1e-5)
    return ttnn.to_torch(y), torch.nn.functional.layer_norm(x.float(), [64], w.float(), b.float())
