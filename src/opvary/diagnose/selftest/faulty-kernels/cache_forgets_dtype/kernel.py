"""The cached program is keyed on the shape alone, so a float32 call runs through the first call's bfloat16 buffers."""

import ttnn

from opvary import kernel

PROGRAMS = {}


def cast(x, dtype):
    return x if x.dtype == dtype else ttnn.typecast(x, dtype)


@kernel("aten.tanh.default")
def k(x, *, meta):
    buffers = PROGRAMS.setdefault((tuple(x.shape),), meta.dtype)
    return cast(ttnn.tanh(cast(x, buffers)), meta.dtype)
