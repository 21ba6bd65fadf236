"""Meta kernels without importing torch's compiler.

torch writes many meta kernels in Python, and wraps each so that its first call imports torch._dynamo, only
to switch that off. The import takes longer than most runs on the model. A runner compiles nothing, so the
wrappers are told that the work is done. If torch changes them, this finds nothing and costs those seconds.
"""

import sys
from functools import cache
from types import FunctionType
from typing import Any

import torch

from opvary.memory import lasting_objects


@cache
def skip_dynamo_import() -> None:
    if "torch._dynamo" in sys.modules or not hasattr(torch, "_disable_dynamo"):
        return
    wrapper_code = torch._disable_dynamo(len).__code__
    tables: list[dict[Any, Any]] = list(torch._decomp.global_decomposition_table.values())
    modules = (
        torch._decomp.decompositions,
        torch._meta_registrations,
        torch._refs,
        torch._refs.linalg,
        torch._refs.nn.functional,
        torch._refs.special,
        torch._prims,
    )
    tables += map(vars, modules)
    for found in (it for table in tables for it in table.values()):
        while isinstance(found, FunctionType) and (inner := getattr(found, "__wrapped__", None)):
            if found.__code__ is wrapper_code:
                vars(inner).setdefault("__dynamo_disable", inner)
            found = inner


@cache
def load_meta_kernels() -> None:
    """The first of them to run imports sympy, which would otherwise hold up a case."""
    with lasting_objects():
        torch.empty(1, device="meta").add(1)
