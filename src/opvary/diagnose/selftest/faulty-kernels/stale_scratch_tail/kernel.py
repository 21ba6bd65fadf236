"""The scratch is zeroed only when it is allocated, so a shorter row is summed with the tail of an earlier, longer one."""

import ttnn

from opvary import kernel

SCRATCH = {}


def staged(x, empty):
    """x in the front of a scratch that only grows, in whole tiles. The rest should hold `empty`."""
    *outer, width = x.shape
    key, whole = (tuple(outer), x.dtype), -(-width // 32) * 32
    old = SCRATCH.get(key)
    if old is None or old.shape[-1] < whole:
        old = ttnn.full([*outer, whole], empty, dtype=x.dtype, layout=ttnn.TILE_LAYOUT, device=x.device())
    if width == old.shape[-1]:
        SCRATCH[key] = ttnn.clone(x)
    else:
        SCRATCH[key] = ttnn.concat(
            [x, ttnn.slice(old, [0] * len(outer) + [width], list(old.shape))], len(outer)
        )
    return SCRATCH[key]


@kernel("aten.sum.dim_IntList")
def k(x, dim, keepdim, *, compute_config):
    axes = sorted(axis % len(x.shape) for axis in dim or range(len(x.shape)))
    x = staged(x, 0.0) if len(x.shape) - 1 in axes else x
    return ttnn.sum(x, axes, keepdim, compute_kernel_config=compute_config)
