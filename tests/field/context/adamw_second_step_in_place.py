"""An in-place AdamW step, after one on other buffers with another rate and step."""

import torch
import ttnn


def up(x, device, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, **more):
    return ttnn.from_torch(x, dtype=dtype, layout=layout, device=device, **more)


def down(t):
    return ttnn.to_torch(t).float()


def run(device):
    torch.manual_seed(7)
    kept = []
    for rate, step in ((0.01, 1), (0.25, 4)):
        p, g, m, v = (up(torch.rand(32, 32) + 0.5, device) for _ in range(4))
        p0, g0, m0, v0 = (down(t) for t in (p, g, m, v))
        ttnn.operations.moreh.adamw(
            p, g, m, v, rate, 0.5, 0.75, 1e-6, 0.0, step, False, param_out=p, exp_avg_out=m, exp_avg_sq_out=v
        )
        kept.append((p, g, m, v))
    first, second = (m0 + g0) / 2 / (1 - 0.5**4), (3 * v0 + g0 * g0) / 4 / (1 - 0.75**4)
    return down(p), p0 - 0.25 * first / (second.sqrt() + 1e-6)
