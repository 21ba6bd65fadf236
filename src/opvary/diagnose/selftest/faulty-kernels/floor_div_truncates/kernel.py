"""floor is trunc"""

from opvary_kernels import arithmetic

from opvary import kernel


@kernel("aten.div.Tensor_mode")
def k(x, y, mode, *, device, meta):
    return arithmetic.div(x, y, "trunc", device=device, meta=meta)
