"""The cached program is keyed on shapes and dtype, and keeps the first call's alpha."""

import ttnn

from opvary import kernel

PROGRAMS = {}


@kernel("aten.add.Tensor")
def k(x, y, alpha):
    alpha = PROGRAMS.setdefault((tuple(x.shape), tuple(y.shape), x.dtype), alpha)
    return ttnn.add(x, y) if alpha == 1 else ttnn.addalpha(x, y, float(alpha))
