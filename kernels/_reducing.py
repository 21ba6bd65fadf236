"""What the kernels that reduce have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import ttnn

Dims = int | Sequence[int] | None


def axes(x: ttnn.Tensor, dim: Dims) -> list[int]:
    """Counted from the front. To torch, no dimension at all means every one."""
    rank = len(x.shape)
    given = [dim] if isinstance(dim, int) else list(dim or range(rank))
    return sorted(each % rank for each in given) if rank else []


def as_dtype(x: ttnn.Tensor, dtype: Any) -> ttnn.Tensor:
    return x if x.dtype == dtype else ttnn.typecast(x, dtype)


def shaped(x: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    return x if list(x.shape) == list(shape) else ttnn.reshape(x, list(shape))


def tiled(x: ttnn.Tensor) -> ttnn.Tensor:
    return ttnn.to_layout(x, ttnn.TILE_LAYOUT)


def scaled(x: ttnn.Tensor, factor: float) -> ttnn.Tensor:
    return x if factor == 1 else ttnn.multiply(x, float(factor))


def reduce(
    function: Callable[..., ttnn.Tensor], x: ttnn.Tensor, dim: Dims, keepdim: bool, config: Any, **more: Any
) -> ttnn.Tensor:
    return function(x, axes(x, dim) or None, keepdim, compute_kernel_config=config, **more)
