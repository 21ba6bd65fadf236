"""uniform with the right mean and variance"""

from opvary_kernels import sampling

from opvary import kernel


@kernel("aten.randn.default")
def k(*r, device, meta):
    return sampling._uniform(meta.shape, meta.dtype, device, -(3**0.5), 3**0.5)
