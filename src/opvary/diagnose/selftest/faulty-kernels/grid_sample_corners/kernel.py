"""align_corners is inverted"""

from opvary_kernels import upsampling

from opvary import kernel


@kernel("aten.grid_sampler_2d.default", layout="row_major")
def k(x, g, m, p, c, *, meta):
    return upsampling.grid_sample(x, g, m, p, not c, meta=meta)
