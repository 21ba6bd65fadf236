"""where on sharded operands, after the same call on other buffers."""

import torch
import ttnn


def up(x, device, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, **more):
    return ttnn.from_torch(x, dtype=dtype, layout=layout, device=device, **more)


def down(t):
    return ttnn.to_torch(t).float()


def run(device):
    torch.manual_seed(7)
    core = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(0, 0))])
    spec = ttnn.ShardSpec(core, (32, 32), ttnn.ShardOrientation.ROW_MAJOR)
    memory = ttnn.MemoryConfig(ttnn.TensorMemoryLayout.BLOCK_SHARDED, ttnn.BufferType.L1, spec)
    kept = []
    for _ in range(2):
        mask, a, b = (
            up(t, device, memory_config=memory)
            for t in ((torch.rand(32, 32) > 0.5).float(), *torch.randn(2, 32, 32))
        )
        kept.append((mask, a, b, ttnn.where(mask, a, b)))
    return down(kept[1][3]), torch.where(down(mask) != 0, down(a), down(b))
