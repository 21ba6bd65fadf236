"""Meta kernels without importing torch's compiler.

torch writes many meta kernels in Python, and wraps each so that its first call imports torch._dynamo, only
to switch that off. The import takes longer than most runs on the `model` target. A runner compiles
nothing, so the wrappers are marked as already set up. If torch changes them, the only cost is the slow import.
"""

import sys
from functools import cache
from types import FunctionType
from typing import Any

import torch

from opvary.memory import long_lived_objects


@cache
def skip_dynamo_import() -> None:
    """Keep torch's Python meta kernels from importing torch._dynamo on their first call."""
    if "torch._dynamo" in sys.modules or not hasattr(torch, "_disable_dynamo"):
        return
    wrapper_code = torch._disable_dynamo(len).__code__
    tables: list[dict[Any, Any]] = [*torch._decomp.global_decomposition_table.values(), vars(torch._refs)]
    waiting, seen = [kernel for table in tables for kernel in table.values()], set()
    while waiting:
        function = waiting.pop()
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            wrapped = [cell.cell_contents for cell in function.__closure__ or ()]
            waiting += wrapped
            if function.__code__ is wrapper_code:
                vars(wrapped[0]).setdefault("__dynamo_disable", wrapped[0])


@cache
def load_meta_kernels() -> None:
    """Run one meta kernel now. The first call imports sympy, which would otherwise delay a case."""
    with long_lived_objects():
        torch.empty(1, device="meta").add(1)
