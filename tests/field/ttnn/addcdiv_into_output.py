"""addcdiv in bfloat8_b into a given output tensor, which is then read."""

import torch
import ttnn


def up(x, device, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, **more):
    return ttnn.from_torch(x, dtype=dtype, layout=layout, device=device, **more)


def run(device):
    torch.manual_seed(3)
    a, b, c, out = (
        up(t, device, ttnn.bfloat8_b) for t in (*(torch.rand(3, 32, 64) + 1), torch.zeros(32, 64))
    )
    ttnn.addcdiv(a, b, c, value=0.5, output_tensor=out)
    return ttnn.to_torch(out), torch.addcdiv(*(ttnn.to_torch(t) for t in (a, b, c)), value=0.5)
