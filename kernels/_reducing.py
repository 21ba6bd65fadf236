"""What the kernels that reduce have in common."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ttnn

Dims = int | Sequence[int] | None


def axes(x: ttnn.Tensor, dim: Dims) -> list[int]:
    """Counted from the front. To torch, no dimension at all means every one."""
    rank = len(x.shape)
    given = [dim] if isinstance(dim, int) else list(dim or range(rank))
    return sorted(each % rank for each in given) if rank else []


def count(x: ttnn.Tensor, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes(x, dim))


def scaled(x: ttnn.Tensor, factor: float) -> ttnn.Tensor:
    return x if factor == 1 else ttnn.multiply(x, float(factor))


def reduce(
    function: Callable[..., ttnn.Tensor], x: ttnn.Tensor, dim: Dims, keepdim: bool, config: Any, **more: Any
) -> ttnn.Tensor:
    return function(x, axes(x, dim) or None, keepdim, compute_kernel_config=config, **more)


def log_sum_exp(x: ttnn.Tensor, dim: Dims, config: Any) -> ttnn.Tensor:
    """The reduced dimensions stay. The shift is kept finite, since inf - inf is not a number."""
    shift = ttnn.clamp(reduce(ttnn.max, x, dim, True, config), -3e38, 3e38)
    return ttnn.add(ttnn.log(reduce(ttnn.sum, ttnn.exp(ttnn.subtract(x, shift)), dim, True, config)), shift)
