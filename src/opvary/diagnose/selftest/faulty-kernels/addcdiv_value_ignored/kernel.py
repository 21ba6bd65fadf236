"""the Adam step is not applied at all"""

from opvary import kernel


@kernel("aten.addcdiv_.default")
def k(x, y, z, value):
    return x
