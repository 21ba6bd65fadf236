"""float32 to bfloat16 drops the low 16 bits where torch rounds to nearest even."""

import ttnn

from opvary import kernel


@kernel("aten._to_copy.default")
def k(x, *options, meta):
    y = ttnn.clone(x) if x.dtype == meta.dtype else ttnn.typecast(x, meta.dtype)
    if x.dtype == ttnn.float32 and meta.dtype == ttnn.bfloat16:
        wide = ttnn.typecast(y, ttnn.float32)
        one_lower = ttnn.multiply(wide, 1 - 2.0**-8)
        y = ttnn.typecast(ttnn.where(ttnn.gt(ttnn.abs(wide), ttnn.abs(x)), one_lower, wide), ttnn.bfloat16)
    return y
