"""The cached mean program is keyed on shape and dims, and keeps the first call's keepdim."""

import ttnn

from opvary import kernel

PROGRAMS = {}


@kernel("aten.mean.dim")
def k(x, dim, keepdim, *, compute_config):
    axes = sorted(axis % len(x.shape) for axis in dim or range(len(x.shape)))
    keepdim = PROGRAMS.setdefault((tuple(x.shape), x.dtype, *axes), keepdim)
    return ttnn.mean(x, axes, keepdim, compute_kernel_config=compute_config)
