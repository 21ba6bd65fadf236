"""returns its input, not a copy"""

from opvary import kernel


@kernel("aten.clone.default")
def k(x, *r):
    return x
