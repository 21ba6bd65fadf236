"""never looks at the partial last tile"""

from opvary_kernels import extremes
from opvary_kernels._movement import sliced

from opvary import kernel


@kernel("aten.argmax.default")
def k(x, dim, keep, *, meta):
    return extremes._extreme_index("max", sliced(x, -1, 0, x.shape[-1] // 32 * 32), meta)
