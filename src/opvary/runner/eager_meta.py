"""Meta kernels without importing torch's compiler.

torch writes many meta kernels in Python, and wraps each so that its first call imports torch._dynamo, only
to switch that off. The import takes longer than most runs on the model. A runner compiles nothing, so the
wrappers are told that the work is done. If torch changes them, this finds nothing and costs those seconds.
"""

import gc
import sys
from functools import cache
from types import FunctionType

import torch

from opvary.memory import lasting_objects


@cache
def skip_dynamo_import() -> None:
    if "torch._dynamo" in sys.modules or not hasattr(torch, "_disable_dynamo"):
        return
    wrapper_code = torch._disable_dynamo(len).__code__
    gc.unfreeze()  # frozen objects are not listed
    everything = gc.get_objects()
    gc.freeze()
    for found in everything:
        if type(found) is FunctionType and found.__code__ is wrapper_code:
            cells = dict(zip(wrapper_code.co_freevars, found.__closure__ or (), strict=True))
            inner = cells["fn"].cell_contents if "fn" in cells else None
            if type(inner) is FunctionType:
                vars(inner).setdefault("__dynamo_disable", inner)


@cache
def load_meta_kernels() -> None:
    """The first of them to run imports sympy, which would otherwise hold up a case."""
    with lasting_objects():
        torch.empty(1, device="meta").add(1)
