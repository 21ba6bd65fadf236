"""Tensors made from nothing, or from another's shape."""

from __future__ import annotations

import torch
from torch import Tensor

from opvary.data.tensor import HOST_DTYPES
from opvary.ops.call import Unjudged
from opvary.ops.ttnn.declare import taking, ttnn

LONGEST_RANGE = 2**26


def full(shape: list[int], fill_value: float, dtype: str | None) -> Tensor:
    """Return a constant tensor. It is one expanded element, so even a huge shape allocates nothing."""
    host_dtype = getattr(torch, HOST_DTYPES.get(dtype, dtype) if dtype else "bfloat16")
    return torch.tensor(fill_value, dtype=torch.float64).to(host_dtype).expand(shape)


def _arange(start: int | None, end: int, step: int | None) -> Tensor:
    numbers = range(start or 0, end, step or 1)
    if len(numbers) > LONGEST_RANGE:
        raise Unjudged("end", "the range is too long")
    return torch.arange(len(numbers)) * numbers.step + numbers.start


ttnn("zeros", lambda shape, dtype: full(shape, 0, dtype), kind="exact")
ttnn("ones", lambda shape, dtype: full(shape, 1, dtype), kind="exact")
ttnn("empty", lambda shape, dtype: full(shape, 0, dtype), kind="uninitialized")
ttnn("full", full, kind="fill")
ttnn("arange", _arange, kind="basic")
ttnn("zeros_like", taking(torch.zeros_like, "tensor"), kind="exact")
ttnn("ones_like", taking(torch.ones_like, "tensor"), kind="exact")
ttnn("full_like", taking(lambda x, value: torch.full_like(x, value), "tensor", "fill_value"), kind="fill")
