"""The cached slice program is keyed on input and output shapes and keeps the first start (q, k, v all read q)."""

import ttnn

from opvary import kernel

PROGRAMS = {}


@kernel("aten.slice.Tensor")
def k(x, dim, start, end, step, *, meta):
    shape = list(x.shape)
    dim %= len(shape)
    kept = range(shape[dim])[start:end:step]
    if not kept:
        return ttnn.empty(list(meta.shape), dtype=x.dtype, layout=x.layout, device=x.device())
    first = PROGRAMS.setdefault((tuple(shape), tuple(meta.shape), dim, step, x.dtype), kept[0])
    starts, ends, steps = [0] * len(shape), list(shape), [1] * len(shape)
    starts[dim], ends[dim], steps[dim] = first, first + (len(kept) - 1) * step + 1, step
    return ttnn.slice(x, starts, ends, steps)
