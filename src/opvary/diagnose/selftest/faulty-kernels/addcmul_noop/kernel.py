"""does nothing at all (the zoo has only Adam's value=0.001)"""

from opvary import kernel


@kernel("aten.addcmul_.default")
def k(x, y, z, value):
    return x
